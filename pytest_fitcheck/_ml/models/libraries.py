"""Importing the optional libraries."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import warnings
from types import ModuleType

from ..._core.errors import Unsupported


def require(name: str, purpose: str) -> ModuleType:
    """Import an optional library, or raise ``Unsupported`` saying that ``purpose`` needs it.

    Warnings are silenced during the import, since they would trip ``-W error``.
    """
    if importlib.util.find_spec(name) is None:
        raise Unsupported(f"{purpose} needs {name}, which is not installed")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return importlib.import_module(name)


def drop_quantization_tables() -> None:
    """Clear bitsandbytes' cache of quantization tables.

    It keeps them on the first device that used them, and the next dry run may use another.
    """
    getattr(sys.modules.get("bitsandbytes.functional"), "name2qmap", {}).clear()
