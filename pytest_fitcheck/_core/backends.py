"""The kinds of card that torch drives through a module like ``torch.cuda``."""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass
from types import ModuleType


@dataclass(frozen=True)
class Backend:
    """What differs between kinds of card. All else goes through ``torch.get_device_module``."""

    device_type: str
    """Its name in ``torch.device``, which is also that of its module."""
    collectives: str
    """Its backend for ``torch.distributed``."""
    visibility: tuple[str, ...]
    """The environment variables that hide its cards."""
    package: str | None = None
    """The package that adds it to torch, if torch does not have it."""


BACKENDS = {
    "cuda": Backend(
        "cuda", "nccl", ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "NVIDIA_VISIBLE_DEVICES")
    ),
    "rocm": Backend("cuda", "nccl", ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")),
    "xpu": Backend("xpu", "xccl", ("ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR")),
    "npu": Backend(
        "npu", "hccl", ("ASCEND_RT_VISIBLE_DEVICES", "ASCEND_VISIBLE_DEVICES"), "torch_npu"
    ),
}
"""By ``Device.kind``, in the order in which they are looked for."""
CARD_TYPES = tuple(dict.fromkeys(backend.device_type for backend in BACKENDS.values()))


def module_of(kind: str) -> ModuleType:
    """Return torch's module for a kind of card, such as ``torch.cuda``. It imports torch."""
    backend, torch = BACKENDS[kind], importlib.import_module("torch")
    if backend.package and not hasattr(torch, backend.device_type):
        importlib.import_module(backend.package)
    module: ModuleType = torch.get_device_module(backend.device_type)
    return module


def started_modules() -> list[ModuleType]:
    """Return the module of each backend that this process has started. It imports nothing."""
    modules = (getattr(sys.modules.get("torch"), name, None) for name in CARD_TYPES)
    return [module for module in modules if module is not None and module.is_initialized()]
