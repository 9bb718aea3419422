"""Where the installed release of torch changes how a card behaves."""

from __future__ import annotations

import os

import torch

from .._core.device import Device
from .._core.runtime import Runtime, runtime_for

TORCH = tuple(map(int, torch.__version__.split(".")[:2]))


def installed_runtime(device: Device) -> Runtime:
    """Return the allocator and workspaces that this torch and this environment give a device."""
    return runtime_for(device, os.environ, oldest_first=TORCH >= (2, 13))
