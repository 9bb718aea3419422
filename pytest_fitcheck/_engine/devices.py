"""Finding the accelerators that torch can really use."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from .._core.device import Device, nvidia_bf16
from .._core.errors import one_line

_T = TypeVar("_T")


def inspect_devices() -> dict[str, Any]:
    """Each accelerator that passes an allocation and a kernel, and why the others do not."""
    kind, count = _backend()
    devices, unusable = [], []
    for index in range(count):
        try:
            devices.append(dataclasses.asdict(_prove(kind, index)))
        except Exception as error:
            unusable.append(f"{kind}:{index}: {one_line(error, 160)}")
    return {"devices": devices, "unusable": unusable}


def local_device(wanted: object) -> Device:
    """Where a test runs when nothing was checked: the first accelerator that works, or the CPU."""
    kind, count = ("cpu", 0) if wanted == "cpu" else _backend()
    for index in range(count):
        with contextlib.suppress(RuntimeError):
            return _prove(kind, index)
    return Device(kind="cpu", name="CPU", total_bytes=None)


def device_of_rank(device: Device) -> Device:
    """Inside a process group, each rank on a host takes the card of its own number."""
    if device.index is None or not torch.distributed.is_initialized():
        return device
    backend: Any = torch.xpu if device.kind == "xpu" else torch.cuda
    index = torch.distributed.get_rank() % backend.device_count()
    backend.set_device(index)
    return dataclasses.replace(device, index=index)


def _prove(kind: str, index: int) -> Device:
    device = _describe(kind, index)
    if torch.ones(8, device=device.torch_device).mul(2).sum().item() != 16:
        raise RuntimeError("a kernel gave a wrong result")
    return device


def _describe(kind: str, index: int) -> Device:
    if kind == "mps":
        bf16 = _or_none(lambda: torch.ones(1, dtype=torch.bfloat16, device="mps").sum().item())
        total = _or_none(torch.mps.recommended_max_memory)
        return Device(
            kind=kind, name="Apple GPU", total_bytes=total, bf16="native" if bf16 else "none"
        )
    backend: Any = torch.xpu if kind == "xpu" else torch.cuda
    properties = backend.get_device_properties(index)
    # ROCm reports a capability too, but it is not NVIDIA's.
    capability = (properties.major, properties.minor) if kind == "cuda" else None
    converts = getattr(properties, "has_bfloat16_conversions", True)
    uuid = getattr(properties, "uuid", None)
    return Device(
        kind=kind,
        name=properties.name,
        total_bytes=properties.total_memory or None,
        free_bytes=_or_none(lambda: backend.mem_get_info(index)[0]),
        compute_capability=capability,
        bf16=nvidia_bf16(capability) if capability else "native" if converts else "emulated",
        architecture=properties.gcnArchName.partition(":")[0] if kind == "rocm" else None,
        index=index,
        uuid=f"GPU-{uuid}" if uuid else None,
    )


def _backend() -> tuple[str, int]:
    if torch.cuda.is_available():
        return "rocm" if torch.version.hip else "cuda", torch.cuda.device_count()
    if torch.xpu.is_available():
        return "xpu", torch.xpu.device_count()
    return "mps", int(torch.backends.mps.is_available())


def _or_none(read: Callable[[], _T]) -> _T | None:
    try:
        return read()
    except (RuntimeError, TypeError):
        return None
