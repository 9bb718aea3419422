"""Finding the accelerators that torch can really use."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import importlib.util
import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import psutil
import torch

from .._core.backends import BACKENDS, module_of
from .._core.device import Accelerators, Device, nvidia_bf16
from .._core.error_kinds import ErrorKind, classify_error
from .._core.errors import one_line
from . import torch_compat as compat

_T = TypeVar("_T")
_TAKEN = re.compile("busy or unavailable|device (is )?already in use")


def inspect_devices() -> Accelerators:
    """Return the accelerators that work, those that are only busy, and why the others fail."""
    unusable: list[str] = []
    kind, count = _backend(unusable)
    working: list[Device] = []
    busy: list[Device] = []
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
    kind, count = ("cpu", 0) if wanted == "cpu" else _backend([])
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
    if BACKENDS[card.kind].device_type != "cuda":
        with module_of(card.kind).device(card.index) if card.index else contextlib.nullcontext():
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


def torch_device_of(device: Device) -> torch.device:
    """Return a device as torch names it. Some names work only once their package is loaded."""
    if device.kind in BACKENDS:
        module_of(device.kind)
    return torch.device(device.torch_device)


def shares_ram(kind: str, index: int) -> bool:
    """Return whether a card's memory is the system's RAM, as on a GB10."""
    return bool(getattr(module_of(kind).get_device_properties(index), "is_integrated", False))


def device_of_rank(device: Device) -> Device:
    """Return this rank's card, and make it current. Outside a process group, return ``device``."""
    if device.index is None or not torch.distributed.is_initialized():
        return device
    backend = module_of(device.kind)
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
    backend = module_of(kind)
    properties = backend.get_device_properties(index)
    # ROCm reports a capability too, but it is not NVIDIA's.
    capability = (properties.major, properties.minor) if kind == "cuda" else None
    converts = getattr(properties, "has_bfloat16_conversions", True)
    bf16_way = nvidia_bf16(capability) if capability else "native" if converts else "emulated"
    if BACKENDS[kind].package and not backend.is_bf16_supported():
        bf16_way = "none"
    uuid = getattr(properties, "uuid", None)
    free = _or_none(lambda: backend.mem_get_info(index)[0])
    if shares_ram(kind, index):  # CUDA counts the page cache as used
        free = min(psutil.virtual_memory().available, properties.total_memory)
    return Device(
        kind=kind,
        name=properties.name,
        total_bytes=properties.total_memory or None,
        free_bytes=free,
        compute_capability=capability,
        bf16=bf16_way,
        architecture=properties.gcnArchName.partition(":")[0] if kind == "rocm" else None,
        index=index,
        uuid=f"GPU-{uuid}" if uuid and not BACKENDS[kind].package else None,
    )


def _backend(unusable: list[str]) -> tuple[str, int]:
    """Return the kind and number of the cards. Add to ``unusable`` a package that cannot load."""
    for kind, backend in BACKENDS.items():
        if kind == ("cuda" if torch.version.hip else "rocm"):
            continue
        if backend.package and not hasattr(torch, backend.device_type):
            if not importlib.util.find_spec(backend.package):
                continue
            try:
                module_of(kind)
            except Exception as error:
                unusable.append(f"{backend.package}: {one_line(error, 160)}")
                continue
        if module_of(kind).is_available():
            return kind, module_of(kind).device_count()
    return "mps", int(torch.backends.mps.is_available())


def _or_none(read: Callable[[], _T]) -> _T | None:
    try:
        return read()
    except (RuntimeError, TypeError):
        return None
