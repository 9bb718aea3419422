"""The folders in which a body's dry run keeps files of its own."""

from __future__ import annotations

import functools
import os
from pathlib import Path

from .._core import sandbox_settings
from .._core.device import VIRTUAL_GPU_VARIABLE
from .._sandbox import inside


@functools.cache
def scratch_folder() -> Path:
    """Return the virtual machine's folder. What is in it lasts until the machine is removed."""
    return Path(os.environ[VIRTUAL_GPU_VARIABLE])


@functools.cache
def private_folder() -> Path:
    """Return a folder for files that tests are given, in which one test's changes are dropped."""
    in_view = Path(f"{scratch_folder()}-tests")
    if sandbox_settings.VARIABLE in os.environ and not inside.lasts(in_view):
        return in_view
    return scratch_folder() / "tests"
