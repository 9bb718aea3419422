"""Importing the optional libraries."""

from __future__ import annotations

import importlib
import importlib.util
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
