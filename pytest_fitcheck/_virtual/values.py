"""Reading and writing the values of tensors on the virtual GPU, and knowing which are real."""

from __future__ import annotations

import sys

import torch

from .._core.errors import Undecidable
from .._core.findings import listed_lines
from .._ml import torch_compat as compat
from .._ml.tracing.guesses import MAX_GUESSES, calling_frame, calling_line
from . import hollow, recorder, runtime
from .runtime import ALL_FALSE, ALL_TRUE, ASSUMED, INEXACT, REAL, UNKNOWN, UNWRITTEN

_MAX_INTEGERS, MAX_FLOAT_BYTES = 1 << 20, 1 << 20
_MAX_SPAN = 8 << 20
# Thousands of small weights would fill the RAM, so past a budget only tiny ones keep values.
_BUDGET, _TINY_BYTES = 256 << 20, 16 << 10
_CHECKERS = ("unittest.case", "unittest.util", "_pytest._io.saferepr")
_NOT_ASKING = ("pytest_fitcheck.", "torch._", "torch.utils.")


def guess(place: str | None = None) -> bool:
    """Log the line that is reading a value which is not real, and return the guess for it."""
    state, place = recorder.current, place or calling_line()
    note_uncertain_read()
    if state.only_checks(place) or (state.on_line and _is_read_by_a_checker()):
        return True
    runtime.report(b"assumed", place.encode(errors="replace"))
    state.reads[place] += 1
    if state.ends_loops and state.reads[place] > MAX_GUESSES:
        raise Undecidable(f"the loop at {listed_lines([place])} ends on values that are not known")
    # A loop that waits for the other answer gets it in the end.
    return state.generous != (state.reads[place] % (MAX_GUESSES + 1) == 0)


def _is_read_by_a_checker() -> bool:
    """Return whether unittest is comparing a value, or pytest is showing it in a failure."""
    return calling_frame().f_globals.get("__name__") in _CHECKERS


def note_uncertain_read() -> None:
    """Log that the program has read a value which a card might not give."""
    runtime.report(b"uncertain", b"")


def is_dense_on_card(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and tensor.layout is torch.strided and not tensor.is_nested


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
    if tensor.layout is not torch.strided or tensor.is_nested:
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


def assume(tensor: torch.Tensor, value: int) -> None:
    """Give a value to each element of a small tensor that has none."""
    element = torch.tensor(value, device="cpu").to(tensor.dtype)
    runtime.assume(tensor.data_ptr(), span(tensor), element.data_ptr(), element.itemsize)


def demand(tensor: torch.Tensor) -> bool:
    """Prepare a tensor for being read by the program, and log the line if it is not real.

    Return the guess for its elements, which a tensor that is too large to fill stands for.
    """
    state = state_of(tensor)
    answer = recorder.current.generous
    if state < ASSUMED and tensor.dtype == torch.bool and seeks_rare_values():
        answer = False
    elif state < INEXACT and not runtime.thread.computing:
        answer = guess()
    elif state == INEXACT and not runtime.thread.computing:
        note_uncertain_read()
    if state in (ALL_FALSE, ALL_TRUE):
        answer = state == ALL_TRUE
    if state < ASSUMED and is_small(tensor):
        assume(tensor, int(answer))
    return answer


def seeks_rare_values() -> bool:
    """Return whether a library is asking for the few elements that need more work.

    They are taken to be none. ``trunc_normal_`` draws again until it finds none, and LLM.int8
    finds a few outlier columns in thousands.
    """
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_NOT_ASKING):
        frame = frame.f_back
    module = str(frame.f_globals.get("__name__"))
    if module.startswith("bitsandbytes.backends."):
        runtime.report(b"uncounted", b"int8 outlier columns, which depend on the data")
        return True
    return module == "torch.nn.init"
