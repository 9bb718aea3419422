"""Logging a refused request, and telling whether the program under test got to know of it.

A refusal that stays within a library, as that of telemetry does, is logged as ``aside``. One that
reaches the user's code may have changed what that code does next, and is logged as ``refused``.
"""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType

from .._core import sandbox_settings
from .._core.project import is_users_module


def log_refusal(what: str, address: str) -> None:
    """Log a request whose error is about to be raised. ``address`` is the one to allow."""

    def log(kind: str) -> None:
        with Path(sandbox_settings.settings().log).open("ab", buffering=0) as file:
            file.write(f"{kind} {address}\t{what}\n".encode(errors="replace"))

    log("aside")
    frame: FrameType | None = sys._getframe()
    while frame and not _is_coroutine(frame) and not _would_know(frame):
        frame = frame.f_back
    if frame and _is_coroutine(frame):  # whoever awaits it is not on this stack
        log("refused")
    elif frame and not threading.current_thread().daemon:
        _on_error_in(frame, lambda: log("refused"))


def _is_coroutine(frame: FrameType) -> bool:
    return bool(frame.f_code.co_flags & inspect.CO_COROUTINE)


def _would_know(frame: FrameType) -> bool:
    """Return whether a frame is the user's, or that of a pool which hands errors to its caller."""
    name = frame.f_globals.get("__name__")
    return name in ("__main__", "concurrent.futures.thread") or is_users_module(frame.f_globals)


def _on_error_in(frame: FrameType, callback: Callable[[], None]) -> None:
    """Call back if the call that a frame is making raises, whether or not the frame catches it."""
    tracer, own_tracer = sys.gettrace(), frame.f_trace

    def on_next_event(traced: FrameType, event: str, argument: object) -> None:
        traced.f_trace = own_tracer
        sys.settrace(tracer)
        if event == "exception":
            callback()

    frame.f_trace = on_next_event
    sys.settrace(lambda *event: None)  # a frame's own function is called only while one is set
