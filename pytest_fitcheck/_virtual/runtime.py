"""The preloaded library's own functions, for a process that runs on the virtual GPU."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator
from ctypes import c_char_p, c_double, c_int, c_int64, c_size_t, c_void_p

# What some bytes of device memory hold, as in native/values.h.
UNKNOWN = 0
"""Nothing of use: a kernel would have written there."""
UNWRITTEN = 1
"""Nothing yet, as on a card after ``torch.empty``."""
ALL_FALSE, ALL_TRUE = 2, 3
"""Nothing, but the answer to whether unknown numbers are finite: they are taken to be."""
ASSUMED = 4
"""Values that follow from a guess, or that a kernel from outside torch may have changed."""
INEXACT = 5
"""What a card would hold, up to rounding and the choice of random numbers."""
REAL = 6
"""Exactly what a card would hold."""

_LIBRARY = ctypes.PyDLL(None)  # these return at once, so they keep the GIL

_FLAGS = ("in_operator", "count_to_read", "wants_workspace", "is_reading")


class _Flags(ctypes.Structure):
    _fields_ = tuple((name, c_int64) for name in _FLAGS)


def _bind(name: str, result: type | None, *parameters: type) -> Callable[..., int]:
    function: Callable[..., int] = ctypes.PYFUNCTYPE(result, *parameters)(
        (f"fitcheck_{name}", _LIBRARY)
    )
    return function


state_at = _bind("state", c_int, c_void_p, c_size_t)
mark = _bind("mark", None, c_void_p, c_size_t, c_int)
assume = _bind("assume", None, c_void_p, c_size_t, c_void_p, c_size_t)
held_bytes = _bind("held_bytes", c_size_t)
device_assert = _bind("device_assert", None)
ignore_capacity = _bind("ignore_capacity", None, c_int)
lift_limit = _bind("lift_limit", None, c_int)
restart_peaks = _bind("restart_peaks", None)
clear_host = _bind("clear_host", None, c_void_p, c_size_t)
report = _bind("report", None, c_char_p, c_char_p)
allow_waiting = _bind("allow_waiting", None, c_double)
forget_error = _bind("forget_error", None)
forget_findings = _bind("forget_findings", None)
built_for = _bind("built_for", None, c_int)
guess_workspace = _bind("guess_workspace", c_size_t, c_char_p, c_size_t)
set_generous = _bind("set_generous", None, c_int)
_flags_address = _bind("thread", c_void_p)


def note_uncertain_read() -> None:
    """Log that the program has read a value which a card might not give."""
    report(b"uncertain", b"")


def note_approximate_read() -> None:
    """Log that the program can see something which is close to a card's, but not the same."""
    report(b"approximate", b"")


class _Thread(threading.local):
    """What the running thread is doing. ``flags`` is the library's own thread-local record."""

    def __init__(self) -> None:
        self.flags = _Flags.from_address(_flags_address())
        self.computing = False
        """An operator is running whose result will be computed, whatever its kernel reads."""
        self.is_covered = False
        """An operator is running that settles all that the operators within it write."""
        self.following = False
        """The CPU is computing what a kernel on the card would have."""


thread = _Thread()


@contextlib.contextmanager
def following() -> Iterator[None]:
    """Let the CPU's kernels compute as usual within this context, on hollow tensors too."""
    outer, thread.following = thread.following, True
    try:
        yield
    finally:
        thread.following = outer
