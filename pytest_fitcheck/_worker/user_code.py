"""Importing the user's functions in the worker, as they would be imported beside the target."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from .._core.project import is_users_module
from .._core.workload import Workload
from .._engine.simulator.presence import cuda_present
from .._probe import wire

_imported_with_cuda: set[bool] = set()
"""The answer that modules got if they asked for a GPU while they were imported."""


def decode(data: Mapping[str, Any], *, cuda: bool) -> Workload:
    """A line such as ``DEVICE = "cuda" if torch.cuda.is_available() else "cpu"`` runs at import.

    So the user's modules are imported again when the answer changes.
    """
    if not wire.runs_user_code(data):
        return wire.decode_workload(data)
    if _imported_with_cuda - {cuda}:
        _imported_with_cuda.clear()
        for name, module in list(sys.modules.items()):
            namespace = getattr(module, "__dict__", {})
            if is_users_module(namespace) and namespace["__file__"].endswith(".py"):
                del sys.modules[name]
    with cuda_present(cuda) as askers:
        try:
            return wire.decode_workload(data)
        finally:
            _imported_with_cuda.update([cuda] if askers else [])
