"""Reading and writing the values of tensors on the virtual GPU, and knowing which are real."""

from __future__ import annotations

import torch

from .._ml import torch_compat as compat
from . import hollow, runtime
from .runtime import ASSUMED, REAL, UNKNOWN, UNWRITTEN

_MAX_INTEGERS, MAX_FLOAT_BYTES = 1 << 20, 1 << 20
_MAX_SPAN = 8 << 20
# Thousands of small weights would fill the RAM, so past a budget only tiny ones keep values.
_BUDGET, _TINY_BYTES = 256 << 20, 16 << 10


def is_dense_on_card(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and tensor.layout is torch.strided and not _is_packed(tensor)


def _is_packed(tensor: torch.Tensor) -> bool:
    return tensor.is_nested or tensor.is_quantized


def span(tensor: torch.Tensor) -> int:
    """Return the bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum([(size - 1) * stride for size, stride in steps])) * tensor.itemsize


def is_small(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is cheap enough to compute and to keep."""
    size = tensor.nbytes
    if size > _TINY_BYTES:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor.numel() <= _MAX_INTEGERS and span(tensor) <= _MAX_SPAN
        if size > MAX_FLOAT_BYTES or runtime.held_bytes() > _BUDGET:
            return False
    return span(tensor) <= _MAX_SPAN


def state_of(tensor: torch.Tensor) -> int:
    """Return one of ``runtime``'s states. A tensor on the CPU is real, unless it is hollow."""
    if tensor.layout is not torch.strided or _is_packed(tensor):
        return UNKNOWN
    if tensor.is_cuda:
        return runtime.state_at(tensor.data_ptr(), span(tensor))
    return UNKNOWN if hollow.is_hollow(tensor) else REAL


def set_state(tensor: torch.Tensor, state: int, before: int = UNKNOWN) -> None:
    """Say what a tensor now holds. Gaps between its elements hold what its span did ``before``."""
    size = span(tensor)
    if state and size > tensor.nbytes and before != UNWRITTEN:
        state = min(state, before) if min(state, before) >= ASSUMED else UNKNOWN
    runtime.mark(tensor.data_ptr(), size, state)


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a CPU tensor over the same bytes."""
    return compat.host_view(tensor, span(tensor)) if tensor.is_cuda else tensor


def assume(tensor: torch.Tensor, value: float) -> None:
    """Give a value to each element of a small tensor that has none."""
    element = torch.tensor(value, device="cpu").to(tensor.dtype)
    runtime.assume(tensor.data_ptr(), span(tensor), element.data_ptr(), element.itemsize)
