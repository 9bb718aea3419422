"""Compiling a model as its mark asks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import cast

import torch
from torch import nn

from ..._core.workload import Workload, is_sharded
from .. import torch_compat as compat
from ..tracing.operators import tensors_in
from .model_profile import blocks, config_of


def compile_model(model: nn.Module, workload: Workload) -> nn.Module:
    """Return the model compiled as the workload asks, unless some of it is compiled already.

    A sharded model is compiled block by block, since its collectives sit between the blocks.
    """
    fullgraph = workload.compile is not True
    options = inductor_options(workload)
    for module in model.modules():
        # transformers falls back on this loss with a logged warning, which would break the graph.
        if config_of(module) is not None and getattr(module, "loss_type", "") is None:
            vars(module)["loss_type"] = "ForCausalLM"
    if not any(map(compat.is_compiled, model.modules())):
        if (is_sharded(workload) or workload.parallel == "device_map") and (units := blocks(model)):
            for unit in units:
                unit.compile(fullgraph=fullgraph, options=options)
        elif workload.mode == "generate":  # generate() would bypass a wrapper
            model.forward = torch.compile(model.forward, fullgraph=fullgraph, options=options)
        else:
            # torch annotates the result as a function, but for a module it is a module.
            model = cast(nn.Module, torch.compile(model, fullgraph=fullgraph, options=options))
    if workload.compile == "dynamic":
        for module in filter(compat.is_compiled, model.modules()):
            compat.before_compiled_call(module, _mark_tokens)
    return model


def inductor_options(
    workload: Workload,
) -> dict[str, str | int | bool | Callable[..., object]] | None:
    """Return the options that ``overlap`` asks of inductor, as in ``torch/_inductor/config.py``."""
    return {"reorder_for_compute_comm_overlap": True} if workload.overlap else None


def token_shape(batch: object) -> tuple[int, int] | None:
    """Return a batch's rows and length, from its ``input_ids`` or else its first matrix."""
    named = [batch["input_ids"]] if isinstance(batch, Mapping) and "input_ids" in batch else []
    matrices = [t for t in (*named, *tensors_in(compat.tree_leaves(batch))) if t.dim() >= 2]
    return (matrices[0].shape[0], matrices[0].shape[1]) if matrices else None


def _mark_tokens(args: object, kwargs: Mapping[str, object]) -> None:
    """Mark as dynamic the token dimension of ids, labels, positions, masks and hidden states."""
    _, length = token_shape(kwargs if "input_ids" in kwargs else (args, kwargs)) or (0, 0)
    if length <= 1:
        return
    for tensor in tensors_in(compat.tree_leaves((args, kwargs))):
        if tensor.dim() == 4 and tensor.shape[2:] == (length, length):  # an attention mask
            dims = [2, 3]
        elif tensor.is_floating_point():  # hidden states, whose width may equal the length
            dims = [1]
        else:
            dims = list(range(1, tensor.dim()))
        for dim in dims:
            if dim < tensor.dim() and tensor.shape[dim] == length:
                compat.mark_dynamic(tensor, dim)
