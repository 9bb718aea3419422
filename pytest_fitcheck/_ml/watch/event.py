"""What a hook sees when it runs."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import psutil
import torch
from torch import nn

from ..._core.backends import CARD_TYPES
from ..._core.errors import InvalidInput


@dataclass(frozen=True, kw_only=True)
class Event:
    """One layer at one moment of a step, as conditions and callbacks receive it."""

    layer: str
    module: nn.Module
    on: str
    """``forward``, ``backward`` or ``gradients``."""
    step: int
    tensors: tuple[torch.Tensor, ...]
    """Detached: the layer's outputs, their gradients, or the gradients of its parameters."""
    inputs: tuple[torch.Tensor, ...] = ()
    loss: float | None = None
    scaled: bool = False
    """A gradient scaler is at work, so gradients may overflow without harm."""

    @property
    def grad_norm(self) -> float:
        """Return the L2 norm of all the gradients. Raise ``InvalidInput`` in forward."""
        if self.on == "forward":
            raise InvalidInput('there is no gradient in forward; use on="gradients"')
        norms = (torch.linalg.vector_norm(dense(t), dtype=_wide(t)) for t in self.tensors)
        return math.hypot(*map(float, norms))

    @property
    def memory_bytes(self) -> int:
        """Return the bytes allocated on the layer's accelerator, or the process's size on a CPU."""
        device = self.tensors[0].device if self.tensors else torch.device("cpu")
        if device.type == "mps":
            return torch.mps.current_allocated_memory()
        if device.type in CARD_TYPES:
            return int(getattr(torch, device.type).memory_allocated(device))
        return psutil.Process().memory_info().rss

    @property
    def nonfinite(self) -> bool:
        """Return whether there is NaN or infinity, other than in a mask or a scaled gradient."""
        if self.on != "forward" and self.scaled:
            return False
        if self.on == "gradients" and self.loss is not None and not math.isfinite(self.loss):
            return True
        # A sum takes one pass and no memory. Only if it is not finite is a closer look needed.
        floats = (dense(t) for t in self.tensors if t.is_floating_point() and t.element_size() > 1)
        suspects = [tensor for tensor in floats if not math.isfinite(tensor.sum())]
        if any(tensor.isnan().any() or tensor.isposinf().any() for tensor in suspects):
            return True
        # Only -inf is left. It may be a mask, unless it is a gradient or a weighted leaf's output.
        has_weights = next(self.module.parameters(False), None) is not None
        overflows = self.on != "forward" or (
            has_weights and next(self.module.children(), None) is None
        )
        return overflows and any(tensor.isneginf().any() for tensor in suspects)


@dataclass(frozen=True, kw_only=True)
class TensorStats:
    """Statistics of one tensor.

    Min, max, mean and std are of the finite values, and ``None`` if there are too few.
    """

    layer: str
    step: int
    shape: tuple[int, ...]
    dtype: str
    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    nan_count: int
    inf_count: int


def statistics(event: Event) -> TensorStats:
    """Return the statistics of an event's first tensor."""
    tensor = event.tensors[0]
    values = dense(tensor).abs() if tensor.is_complex() else dense(tensor).to(_wide(tensor))
    nans, infinities = int(values.isnan().sum()), int(values.isinf().sum())
    values = values[values.isfinite()] if nans or infinities else values
    some = values.numel() > 0
    if some and not math.isfinite(values.square().sum()):
        values = values.to("cpu", torch.float64)
    return TensorStats(
        layer=event.layer,
        step=event.step,
        shape=tuple(tensor.shape),
        dtype=str(tensor.dtype).removeprefix("torch."),
        min=float(values.min()) if some else None,
        max=float(values.max()) if some else None,
        mean=float(values.mean()) if some else None,
        std=float(values.std()) if values.numel() > 1 else None,
        nan_count=nans,
        inf_count=infinities,
    )


def flatten(value: object) -> list[torch.Tensor]:
    """Return the tensors in a tensor, a list, a tuple, a dict or a ``ModelOutput``."""
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in flatten(item)]
    return []


def loss_in(output: object) -> float | None:
    """Return a mapping's ``loss``, or another output's first tensor, if it is a float scalar."""
    loss = output.get("loss") if isinstance(output, Mapping) else next(iter(flatten(output)), None)
    if isinstance(loss, torch.Tensor) and loss.dim() == 0 and loss.is_floating_point():
        return float(loss.detach())
    return None


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Return the stored values of a sparse tensor, or any other tensor as it is."""
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def _wide(tensor: torch.Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32
