"""Spreading a model over the ranks of a process group, with torch's own DDP, FSDP2 and TP."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch.distributed as dist
from torch import nn

from .._core.errors import InvalidInput, Undecidable, Unsupported
from .._core.fields import QUANTIZED
from .._core.workload import Workload, mesh_shape
from .config import text_config
from .context import BuildContext
from .model_profile import config_of

_HEADS = ("num_attention_heads", "num_key_value_heads")
_UNSHARDED = "replicated_with_grad_allreduce"


def check_parallel(workload: Workload, model: nn.Module) -> None:
    """Refuse, before anything is loaded, what cannot be spread as asked."""
    tensor = mesh_shape(workload)[1]
    if workload.parallel != "ddp" and workload.precision in QUANTIZED:
        raise Undecidable(f"{workload.parallel} of quantized weights is not modelled")
    if "tp" in (workload.parallel or ""):
        if workload.lora:
            raise Undecidable("LoRA under tensor parallelism is not modelled")
        if not getattr(model, "tp_plan", None):
            raise Unsupported(f"{type(model).__name__} has no tensor-parallel plan")
        for name in _HEADS:
            heads = getattr(text_config(config_of(model)), name, None)
            if heads and heads % tensor:
                raise InvalidInput(f"{tensor} tensor-parallel ranks do not divide {name}={heads}")
    size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else None
    if size != workload.gpus:
        raise InvalidInput(
            f"parallel={workload.parallel!r} needs a process group of {workload.gpus} ranks; "
            + (f"this one has {size}" if size else "call init_process_group first")
        )


def blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated layers: the entries of the outermost module lists."""
    if isinstance(model, nn.ModuleList | nn.Sequential):
        return [child for child in model if next(child.parameters(), None) is not None]
    return [block for child in model.children() for block in blocks(child)]


def spread(model: nn.Module, workload: Workload, context: BuildContext) -> nn.Module:
    """For FSDP and TP the model is still on the host, and only this rank's part leaves it."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if workload.parallel == "ddp":
        return (
            context.replicate(model) if any(p.requires_grad for p in model.parameters()) else model
        )
    units = blocks(model)
    with context.sharding(model, _largest_unit_bytes(model, units) // mesh_shape(workload)[1]):
        mesh = init_device_mesh(
            context.device.type, mesh_shape(workload), mesh_dim_names=("dp", "tp")
        )
        if "tp" in (workload.parallel or ""):
            _split_tensors(model, mesh["tp"], workload.loss_parallel)
        if "fsdp" in (workload.parallel or ""):
            for unit in (*units, model):
                fully_shard(unit, mesh=mesh["dp"])
    context.place(model)
    return model


def _largest_unit_bytes(model: nn.Module, units: list[nn.Module]) -> int:
    """Keep no parameter beyond this call: FSDP moves each to the card, and then replaces it."""
    in_units = {parameter for unit in units for parameter in unit.parameters()}
    rest = [parameter for parameter in model.parameters() if parameter not in in_units]
    return max(sum(p.nbytes for p in group) for group in (rest, *(u.parameters() for u in units)))


def step_context(workload: Workload) -> contextlib.AbstractContextManager[Any]:
    if not workload.loss_parallel:
        return contextlib.nullcontext()
    from torch.distributed.tensor.parallel import loss_parallel

    context: contextlib.AbstractContextManager[Any] = loss_parallel()
    return context


def _split_tensors(model: Any, mesh: Any, keep_logits_sharded: bool) -> None:
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    gathered = functools.partial(ColwiseParallel, output_layouts=Replicate())
    scattered = functools.partial(RowwiseParallel, input_layouts=Replicate())
    # transformers' names for the styles, in its releases 4 and 5.
    styles: Mapping[str, Any] = {
        "colwise": ColwiseParallel,
        "rowwise": RowwiseParallel,
        **dict.fromkeys(("colwise_gather_output", "colwise_rep"), gathered),
        **dict.fromkeys(("rowwise_split_input", "rowwise_rep", "embedding_rowwise"), scattered),
    }
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    tied = head is not None and head.weight is table.weight
    for name, module in list(model.named_modules()):
        style = _style_of(name, model.tp_plan)
        if module is head and keep_logits_sharded:
            parallelize_module(module, mesh, ColwiseParallel(use_local_output=False))
        elif tied and module in (head, table):
            parallelize_module(module, mesh, gathered() if module is head else scattered())
        elif style in styles:
            parallelize_module(module, mesh, styles[style]())
        elif style == _UNSHARDED:  # each rank sees only its own heads' share of the gradient
            for parameter in module.parameters():
                parameter.register_hook(functools.partial(_summed, mesh.get_group()))
        elif style:
            raise Undecidable(f"the tensor-parallel style {style!r} of {name} is not modelled")
    if tied:
        head.weight = table.weight


def _style_of(name: str, plan: Mapping[str, str]) -> str:
    """transformers 4's plans leave out the norms that follow a split projection."""
    style = next((style for pattern, style in plan.items() if fnmatchcase(name, pattern)), "")
    if not style and name.endswith((".q_norm", ".k_norm")):
        split = _style_of(name.removesuffix("norm") + "proj", plan) == "colwise"
        return _UNSHARDED if split else ""
    return style


def _summed(group: Any, gradient: Any) -> Any:
    total = gradient.clone()
    dist.all_reduce(total, group=group)
    return total
