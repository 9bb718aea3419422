"""Behaviour of a card that depends on the installed release of torch."""

from __future__ import annotations

import os

import torch

from ..._core.allocator.runtime import Runtime, runtime_for
from ..._core.device import Device
from ..._core.units import MIB

TORCH = tuple(map(int, torch.__version__.split(".")[:2]))


def separate_lt_workspace() -> int:
    """Return the bytes of cuBLASLt's own workspace for each thread.

    From torch 2.11 it shares cuBLAS's workspace by default. See
    ``unified_cublas_and_lt_workspaces`` in ``CublasHandlePool.cpp``, and pytorch#168175.
    """
    default = "1" if TORCH >= (2, 11) else "0"
    return MIB if os.environ.get("TORCH_CUBLASLT_UNIFIED_WORKSPACE", default) == "0" else 0


def installed_runtime(device: Device) -> Runtime:
    """Return the allocator and workspaces that this torch and this environment give a device."""
    return runtime_for(device, os.environ, oldest_first=TORCH >= (2, 13))
