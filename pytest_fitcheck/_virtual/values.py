"""Reading and writing the values of tensors on the virtual GPU, and knowing which are real."""

from __future__ import annotations

import functools
import math
import operator

import torch

from .._ml import torch_compat as compat
from . import hollow, runtime
from .runtime import ASSUMED, REAL, UNKNOWN, UNWRITTEN

_MAX_INTEGERS, MAX_FLOAT_BYTES = 1 << 20, 1 << 20
_MAX_SPAN, _MAX_LAYOUTS = 8 << 20, 20_000
# Thousands of small weights would fill the RAM, so past a budget only tiny ones keep values.
_BUDGET, _TINY_BYTES = 256 << 20, 16 << 10
_MOST_HELD = operator.attrgetter("most_held")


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


def is_small(tensor: torch.Tensor, *, ignores_budget: bool = False) -> bool:
    """Return whether a tensor is cheap enough to compute and to keep."""
    size = tensor.nbytes
    if size > _TINY_BYTES:
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor.numel() <= _MAX_INTEGERS and span(tensor) <= _MAX_SPAN
        if size > MAX_FLOAT_BYTES or (not ignores_budget and runtime.held_bytes() > _BUDGET):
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
    runtime.mark(
        tensor.data_ptr(), size, with_gaps(state, before) if size > tensor.nbytes else state
    )


def with_gaps(state: int, before: int) -> int:
    """Return the state of a span, of which some elements were written and the rest were not."""
    if before == UNWRITTEN:
        return state
    return min(state, before) if min(state, before) >= ASSUMED else UNKNOWN


def on_host(tensor: torch.Tensor) -> torch.Tensor:
    """Return a CPU tensor over the same bytes."""
    if layout := layout_of(tensor):
        return layout.host.detach()
    return compat.host_view(tensor, span(tensor)) if tensor.is_cuda else tensor


class Layout:
    """Where a plain tensor lies on a card. ``layout_of`` keeps these, since addresses come back."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.address, self.size = tensor.data_ptr(), span(tensor)
        self.shape, self._stride, self.dtype = tensor.shape, tensor.stride(), tensor.dtype
        self.has_gaps, self.is_float = self.size > tensor.nbytes, tensor.is_floating_point()
        needs_room = self.is_float and tensor.nbytes > _TINY_BYTES
        most_held = _BUDGET if needs_room else math.inf
        self.most_held = most_held if is_small(tensor, ignores_budget=True) else -1
        """It is small while the cards' values take no more than this."""

    @functools.cached_property
    def host(self) -> torch.Tensor:
        """A CPU tensor over the same bytes, whose own shape must not be changed."""
        with torch.inference_mode(False):  # it is written outside that mode too
            return compat.host_tensor(self.address, self.size, self.dtype, self.shape, self._stride)


_layouts: dict[tuple[object, ...], Layout] = {}


def layout_of(tensor: torch.Tensor) -> Layout | None:
    """Return ``None`` unless a tensor is on a card, and its bytes are real numbers as they lie."""
    if not tensor.is_cuda:
        return None
    try:
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_neg()
    except RuntimeError:  # it is sparse or nested
        return None
    if (layout := _layouts.get(key)) is None:
        if not is_dense_on_card(tensor) or tensor.is_complex() or tensor.is_neg():
            return None
        if len(_layouts) > _MAX_LAYOUTS:
            _layouts.clear()
        layout = _layouts[key] = Layout(tensor)
    return layout


def are_small(layouts: list[Layout]) -> bool:
    """Return whether all these tensors are cheap enough to compute and to keep."""
    return runtime.held_bytes() <= min(map(_MOST_HELD, layouts), default=math.inf)


def assume(tensor: torch.Tensor, value: float) -> None:
    """Give a value to each element of a small tensor that has none."""
    element = _element(value, tensor.dtype)
    runtime.assume(tensor.data_ptr(), span(tensor), element.data_ptr(), element.itemsize)


@functools.lru_cache(maxsize=256, typed=True)
def _element(value: float, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(value, device="cpu").to(dtype)
