"""Spreading a model over the ranks of a process group, with torch's own DDP, FSDP2 and DTensor."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import nn

from ...._core.errors import InvalidInput, Undecidable
from ...._core.fields import FOUR_BIT
from ...._core.workload import Workload, inner_ranks, is_sharded, splits
from ... import torch_compat as compat
from ..context import BuildContext
from ..model_profile import blocks, unwrapped
from .experts import ExpertSplitter, check_experts
from .tensors import TensorSplitter, check_tensors

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import FSDPModule

_PREFETCHED = 2  # units, as in torch's FSDP2 tutorial. By default FSDP gathers one ahead.

Prepare = Callable[[list[nn.Module]], None]
"""Does something to a unit's own modules, just before the unit is sharded."""


def check_ranks(
    workload: Workload, model: nn.Module, quantized_as: str | None, is_mixture: bool
) -> None:
    """Raise if the model cannot be parallelized as the workload asks, before weights are loaded."""
    if splits(workload, "tp"):
        check_tensors(model, workload)
    if splits(workload, "ep"):
        check_experts(model, workload, is_mixture)
    if quantized_as and splits(workload, "tp"):
        raise Undecidable(f"torch's tensor-parallel styles cannot split {quantized_as} weights")
    if quantized_as not in (None, *FOUR_BIT) and is_sharded(workload):
        raise Undecidable(
            f"{quantized_as} weights cannot be sharded; only bitsandbytes' 4-bit ones can"
        )
    size = dist.get_world_size() if dist.is_available() and dist.is_initialized() else None
    if size != workload.gpus:
        hint = f"this one has {size}" if size else "call init_process_group first"
        raise InvalidInput(
            f"parallel={workload.parallel!r} needs a process group of {workload.gpus} ranks; {hint}"
        )


def parallelize(
    model: nn.Module, workload: Workload, context: BuildContext, quantize: Prepare | None
) -> nn.Module:
    """Return the model replicated or sharded as ``workload.parallel`` asks.

    A model to be sharded is still on the host. It moves one repeated block at a time, and only
    this rank's part of each stays on the device.
    """
    from torch.distributed.fsdp import register_fsdp_forward_method

    if workload.parallel == "ddp":
        if not any(p.requires_grad for p in model.parameters()):
            return model  # DDP refuses a model with nothing to train
        return context.replicate(model)
    sharder = _Sharder(model, workload, context)
    done: set[nn.Module] = set()
    for unit in (*blocks(model), model):
        own = [module for module in unit.modules() if module not in done]
        done.update(own)
        if quantize:
            quantize(own)
        sharder.shard(unit, own)
    if workload.overlap:
        _prefetch(sharder.gathered[:-1])  # the last is the model, which stays gathered
    if splits(workload, "fsdp") and hasattr(model, "generate"):
        register_fsdp_forward_method(model, "generate")  # it bypasses a wrapper's forward
    return model


class _Sharder:
    """Applies each of a workload's ways of splitting to one unit at a time."""

    def __init__(self, model: nn.Module, workload: Workload, context: BuildContext) -> None:
        from torch.distributed.device_mesh import init_device_mesh

        self.gathered: list[FSDPModule] = []
        """FSDP's units, in the order in which a forward pass reaches them."""
        self._workload, self._context = workload, context
        ranks, inner = workload.gpus or 1, inner_ranks(workload)
        self._outer = self._inner = self._all = init_device_mesh(context.device.type, (ranks,))
        if workload.tp_size or workload.ep_size:
            mesh = init_device_mesh(
                context.device.type, (ranks // inner, inner), mesh_dim_names=("outer", "inner")
            )
            self._outer, self._inner = mesh["outer"], mesh["inner"]
        self._tensors = self._experts = None
        if splits(workload, "tp"):
            self._tensors = TensorSplitter(unwrapped(model), self._inner, workload, context)
        if splits(workload, "ep"):
            self._experts = ExpertSplitter(unwrapped(model), self._inner, context)

    def shard(self, unit: nn.Module, own: list[nn.Module]) -> None:
        """Move a unit to the device, and shard the modules that no earlier unit had."""
        from torch.distributed.fsdp import fully_shard

        experts = self._experts.split(own) if self._experts else []
        if self._tensors:
            self._tensors.split(own)
        self._context.place(unit)
        if self._tensors or self._workload.parallel == "ep":
            self._keep_copies_equal(own)
        if not splits(self._workload, "fsdp"):
            return
        # With a single copy of each expert, FSDP would have nothing to gather.
        whole = experts if self._outer.size() == 1 else []
        inside = [_shard_experts(each, self._outer) for each in experts if not whole]
        ignored = {parameter for module in whole for parameter in module.parameters()}
        mesh = self._all if self._experts else self._outer
        self.gathered += [fully_shard(unit, mesh=mesh, ignored_params=ignored or None), *inside]

    def _keep_copies_equal(self, modules: list[nn.Module]) -> None:
        """Start the trained parameters that are not split from rank 0's values, as DDP does.

        Ranks that share out experts have batches of their own, so they average the gradients too.
        """
        group = self._inner.get_group()
        for parameter in dict.fromkeys(p for m in modules for p in m.parameters(recurse=False)):
            if parameter.requires_grad and compat.local_part(parameter) is parameter:
                dist.broadcast(parameter.detach(), dist.get_global_rank(group, 0), group)
                if self._experts:
                    parameter.register_post_accumulate_grad_hook(functools.partial(_average, group))


def _shard_experts(experts: nn.Module, mesh: DeviceMesh) -> FSDPModule:
    """Shard a rank's experts further. Too few to share out are cut across, as torchtitan does."""
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard

    def placement(parameter: nn.Parameter) -> Shard:
        count, rows = compat.local_part(parameter).shape[:2]
        return Shard(1 if count % mesh.size() and not rows % mesh.size() else 0)

    return fully_shard(experts, mesh=mesh, shard_placement_fn=placement)


def _average(group: dist.ProcessGroup, parameter: torch.Tensor) -> None:
    assert parameter.grad is not None
    dist.all_reduce(parameter.grad.div_(group.size()), group=group)


def _prefetch(units: list[FSDPModule]) -> None:
    for index, unit in enumerate(units):
        unit.set_modules_to_forward_prefetch(units[index + 1 :][:_PREFETCHED])
        unit.set_modules_to_backward_prefetch(units[:index][::-1][:_PREFETCHED])
