"""Compiling a model as its mark asks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .. import _torch_compat as compat
from .._core.workload import Workload
from .._tracing.operators import tensors_in
from .model_profile import config_of
from .parallel import blocks


def compile_model(model: nn.Module, workload: Workload) -> nn.Module:
    """A sharded model is compiled block by block, since its collectives sit between the blocks."""
    whole = workload.compile is not True
    for module in model.modules():
        # transformers falls back on this loss with a logged warning, which would break the graph.
        if config_of(module) is not None and getattr(module, "loss_type", "") is None:
            vars(module)["loss_type"] = "ForCausalLM"
    if not any(map(compat.is_compiled, model.modules())):
        if workload.parallel not in (None, "ddp") and (units := blocks(model)):
            for unit in units:
                unit.compile(fullgraph=whole)
        elif workload.mode == "generate":  # generate() would bypass a wrapper
            model.forward = torch.compile(model.forward, fullgraph=whole)
        else:
            compiled: Any = torch.compile(model, fullgraph=whole)
            model = compiled
    if workload.compile == "dynamic":
        for module in filter(compat.is_compiled, model.modules()):
            compat.before_compiled_call(module, _mark_tokens)
    return model


def token_shape(batch: Any) -> tuple[int, int] | None:
    """The rows and the length of a batch: those of its ids, or else of its first matrix."""
    named = [batch["input_ids"]] if isinstance(batch, Mapping) and "input_ids" in batch else []
    matrices = [t for t in (*named, *tensors_in(compat.tree_leaves(batch))) if t.dim() >= 2]
    return (matrices[0].shape[0], matrices[0].shape[1]) if matrices else None


def _mark_tokens(args: Any, kwargs: dict[str, Any]) -> None:
    """Mark the token dimension of ids, labels, positions, masks and hidden states alike."""
    _, length = token_shape(kwargs if "input_ids" in kwargs else (args, kwargs)) or (0, 0)
    for tensor in tensors_in(compat.tree_leaves((args, kwargs))) if length > 1 else ():
        square_mask = tensor.dim() == 4 and tensor.shape[2:] == (length, length)
        own = (1,) if tensor.is_floating_point() else range(1, tensor.dim())
        for dim in (2, 3) if square_mask else own:
            if dim < tensor.dim() and tensor.shape[dim] == length:
                compat.mark_dynamic(tensor, dim)
