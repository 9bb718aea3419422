"""Importing the optional libraries."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import warnings
from typing import Any

from .._core.errors import Unsupported


def require(name: str, purpose: str) -> Any:
    """The module, imported without the deprecation warnings that would trip ``-W error``."""
    if importlib.util.find_spec(name) is None:
        raise Unsupported(f"{purpose} needs {name}, which is not installed")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return importlib.import_module(name)


def drop_quantization_tables() -> None:
    """bitsandbytes keeps them on the first device that used them, and another run may follow."""
    getattr(sys.modules.get("bitsandbytes.functional"), "name2qmap", {}).clear()
