"""Spreading a model over the ranks of a process group, with torch's own DDP, FSDP2 and TP."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import nn

from .._checkpoints.config import text_config
from .._core.errors import InvalidInput, Undecidable, Unsupported
from .._core.fields import QUANTIZED
from .._core.workload import Workload, mesh_shape
from .context import BuildContext
from .model_profile import config_of

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor.parallel import ParallelStyle
    from transformers import PreTrainedModel

_HEADS = ("num_attention_heads", "num_key_value_heads")
_UNSHARDED = "replicated_with_grad_allreduce"


def check_parallel(workload: Workload, model: nn.Module) -> None:
    """Raise if the model cannot be parallelized as the workload asks, before weights are loaded."""
    tp_ranks = mesh_shape(workload)[1]
    if workload.parallel != "ddp" and workload.precision in QUANTIZED:
        raise Undecidable(f"{workload.parallel} of quantized weights is not modelled")
    if "tp" in (workload.parallel or ""):
        if workload.lora:
            raise Undecidable("LoRA under tensor parallelism is not modelled")
        if not getattr(model, "tp_plan", None):
            raise Unsupported(f"{type(model).__name__} has no tensor-parallel plan")
        for name in _HEADS:
            heads = getattr(text_config(config_of(model)), name, None)
            if heads and heads % tp_ranks:
                raise InvalidInput(f"{tp_ranks} tensor-parallel ranks do not divide {name}={heads}")
    size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else None
    if size != workload.gpus:
        hint = f"this one has {size}" if size else "call init_process_group first"
        raise InvalidInput(
            f"parallel={workload.parallel!r} needs a process group of {workload.gpus} ranks; {hint}"
        )


def blocks(model: nn.Module) -> list[nn.Module]:
    """Return the model's repeated layers: the entries of its outermost module lists."""
    if isinstance(model, nn.ModuleList | nn.Sequential):
        return [child for child in model if next(child.parameters(), None) is not None]
    return [block for child in model.children() for block in blocks(child)]


def parallelize(model: nn.Module, workload: Workload, context: BuildContext) -> nn.Module:
    """Return the model replicated or sharded as ``workload.parallel`` asks.

    For FSDP and TP the model is still on the host, and only this rank's part moves to the device.
    """
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if workload.parallel == "ddp":
        if not any(p.requires_grad for p in model.parameters()):
            return model  # DDP refuses a model with nothing to train
        return context.replicate(model)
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
    """Return the size of the largest FSDP unit, counting what is outside ``units`` as one.

    No parameter may be referenced after this call: FSDP moves each to the card and then replaces
    it, so a reference would keep the unsharded copy there.
    """
    in_units = {parameter for unit in units for parameter in unit.parameters()}
    rest = [parameter for parameter in model.parameters() if parameter not in in_units]
    return max(sum(p.nbytes for p in group) for group in (rest, *(u.parameters() for u in units)))


def step_context(workload: Workload) -> contextlib.AbstractContextManager[object]:
    """Return the context to run steps in: torch's ``loss_parallel``, if the workload asks."""
    if not workload.loss_parallel:
        return contextlib.nullcontext()
    from torch.distributed.tensor.parallel import loss_parallel

    context: contextlib.AbstractContextManager[object] = loss_parallel()
    return context


def _split_tensors(model: PreTrainedModel, mesh: DeviceMesh, keep_logits_sharded: bool) -> None:
    """Apply the model's ``tp_plan`` with torch's own tensor-parallel styles."""
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import (
        ColwiseParallel,
        RowwiseParallel,
        parallelize_module,
    )

    gathered = functools.partial(ColwiseParallel, output_layouts=Replicate())
    scattered = functools.partial(RowwiseParallel, input_layouts=Replicate())
    # transformers' names for the styles, in its releases 4 and 5.
    styles: Mapping[str, Callable[[], ParallelStyle]] = {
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
                parameter.register_hook(functools.partial(_sum_over_ranks, mesh.get_group()))
        elif style:
            raise Undecidable(f"the tensor-parallel style {style!r} of {name} is not modelled")
    if tied:
        head.weight = table.weight


def _style_of(name: str, plan: Mapping[str, str]) -> str:
    """Return the plan's style for the module ``name``, or an empty string.

    transformers 4's plans leave out the norms that follow a split projection, so those are added.
    """
    style = next((style for pattern, style in plan.items() if fnmatchcase(name, pattern)), "")
    if not style and name.endswith((".q_norm", ".k_norm")):
        split = _style_of(name.removesuffix("norm") + "proj", plan) == "colwise"
        return _UNSHARDED if split else ""
    return style


def _sum_over_ranks(group: dist.ProcessGroup, gradient: torch.Tensor) -> torch.Tensor:
    total = gradient.clone()
    dist.all_reduce(total, group=group)
    return total
