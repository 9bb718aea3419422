"""Logging the variables that Python code reads. The sandbox logs those of ``getenv``."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from .._core import patches
from .._core.project import is_users_module
from .._core.user_code.dependencies import VOLATILE
from .._sandbox.noting import note

_IN_ENVIRON = ("os", "collections.abc", "_collections_abc")


def install() -> None:
    """Patch ``os.environ`` and ``os.environb``."""
    noted: set[object] = set()
    listing: list[object] = [None]

    def read(method: Callable[..., object], environ: object, *name: str) -> object:
        if name in noted:
            return method(environ, *name)
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__") in _IN_ENVIRON:
            frame = frame.f_back
        is_users, line = is_users_module(frame.f_globals), (frame.f_code, frame.f_lineno)
        if not name:  # a library only copies them all for a program, or looks for a prefix
            listing[0] = line
            note("e") if is_users else None
        elif line != listing[0] and isinstance(name[0], str | bytes):
            text = os.fsdecode(name[0])
            if is_users or not VOLATILE.fullmatch(text):
                note(f"{'V' if is_users else 'v'}{text}")
                noted.add(name)
        return method(environ, *name)

    for target in ("os:_Environ.__getitem__", "os:_Environ.__iter__"):
        patches.patch(target, patches.around(target, read))
