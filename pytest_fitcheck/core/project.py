"""Telling the user's own files from those of Python, installed packages and fitcheck."""

from __future__ import annotations

import os
import re
from pathlib import Path

_INSTALLED = re.compile(r"[\\/](?:site|dist)-packages[\\/]")
_NOT_PROJECT = (
    str(Path(os.__file__).parent) + os.sep,
    str(Path(__file__).parent.parent) + os.sep,
    "/proc/",
    "/sys/",
    "/dev/",
)


def is_project_file(path: str) -> bool:
    """Editable installs count as the project: their code changes while their version stays."""
    absolute = os.path.isabs(path)  # noqa: PTH117
    return absolute and not path.startswith(_NOT_PROJECT) and not _INSTALLED.search(path)
