"""Finding the accelerators that torch can really use."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import psutil
import torch

from .. import _torch_compat as compat
from .._core.device import Accelerators, Device, nvidia_bf16
from .._core.error_kinds import ErrorKind, classify_error
from .._core.errors import one_line

_T = TypeVar("_T")
_TAKEN = re.compile("busy or unavailable|device (is )?already in use")


def inspect_devices() -> Accelerators:
    """Return the accelerators that work, those that are only busy, and why the others fail."""
    kind, count = _backend()
    working: list[Device] = []
    busy: list[Device] = []
    unusable = []
    for index in range(count):
        try:
            device, is_busy = _try(kind, index)
        except Exception as error:
            unusable.append(f"{kind}:{index}: {one_line(error, 160)}")
        else:
            (busy if is_busy else working).append(device)
    return Accelerators(tuple(working), tuple(busy), tuple(unusable))


def local_device(wanted: object) -> Device:
    """Return the first accelerator that works, or else a busy one, or else the CPU."""
    kind, count = ("cpu", 0) if wanted == "cpu" else _backend()
    fallback = None
    for index in range(count):
        with contextlib.suppress(RuntimeError):
            device, is_busy = _try(kind, index)
            if not is_busy:
                return device
            fallback = fallback or device
    return fallback or Device(kind="cpu", name="CPU", total_bytes=None)


@contextlib.contextmanager
def current_card(card: Device) -> Iterator[None]:
    """Make a card current from when CUDA starts, if it does, and then restore the earlier one."""
    if card.kind == "xpu":
        with torch.xpu.device(card.index) if card.index else contextlib.nullcontext():
            yield
        return
    earlier: list[int] = []
    wanted = [card.index or 0]
    compat.once_cuda_starts(lambda: earlier.extend(map(compat.exchange_card, wanted)))
    try:
        yield
    finally:
        wanted.clear()
        for index in earlier:
            compat.exchange_card(index)


def shares_ram(device_index: int) -> bool:
    """Return whether a CUDA or ROCm card's memory is the system's RAM, as on a GB10."""
    return bool(getattr(torch.cuda.get_device_properties(device_index), "is_integrated", False))


def device_of_rank(device: Device) -> Device:
    """Return this rank's card, and make it current. Outside a process group, return ``device``."""
    if device.index is None or not torch.distributed.is_initialized():
        return device
    backend = torch.xpu if device.kind == "xpu" else torch.cuda
    index = torch.distributed.get_rank() % backend.device_count()
    backend.set_device(index)
    return dataclasses.replace(device, index=index)


def _try(kind: str, index: int) -> tuple[Device, bool]:
    """Run a kernel on a device, and return the device and whether it is busy. Raise if it fails."""
    device = _describe(kind, index)
    try:
        total = torch.ones(8, device=device.torch_device).mul(2).sum().item()
    except RuntimeError as error:
        # CUDA refuses a context on a full card, and on one that another process has to itself.
        if classify_error(error) is ErrorKind.OOM or _TAKEN.search(str(error)):
            return device, True
        raise
    if total != 16:
        raise RuntimeError("a kernel gave a wrong result")
    return device, False


def _describe(kind: str, index: int) -> Device:
    if kind == "mps":
        bf16 = _or_none(lambda: torch.ones(1, dtype=torch.bfloat16, device="mps").sum().item())
        total = _or_none(torch.mps.recommended_max_memory)
        return Device(
            kind=kind, name="Apple GPU", total_bytes=total, bf16="native" if bf16 else "none"
        )
    backend = torch.xpu if kind == "xpu" else torch.cuda
    properties = backend.get_device_properties(index)
    # ROCm reports a capability too, but it is not NVIDIA's.
    capability = (properties.major, properties.minor) if kind == "cuda" else None
    converts = getattr(properties, "has_bfloat16_conversions", True)
    uuid = getattr(properties, "uuid", None)
    free = _or_none(lambda: backend.mem_get_info(index)[0])
    if kind != "xpu" and shares_ram(index):  # CUDA counts the page cache as used
        free = min(psutil.virtual_memory().available, properties.total_memory)
    return Device(
        kind=kind,
        name=properties.name,
        total_bytes=properties.total_memory or None,
        free_bytes=free,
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
