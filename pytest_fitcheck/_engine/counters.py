"""A real card's own allocator, as a dry run caps and reads it."""

from __future__ import annotations

from typing import Any

from .._core.device import Device
from .._core.result import MEASURED, Memory
from .._core.units import GIB, MIB

_IDLE = 64 * MIB  # what a display server or a monitor holds on an otherwise idle card
_CONTEXT_GROWTH = GIB  # a context grows as kernels load (stas00/ml-engineering, debug/pytorch.md)


class Counters:
    """A device's own allocator: its cap and its peak counters."""

    def __init__(self, backend: Any, device: Device, capacity: int | None) -> None:
        self.device = device
        self.capacity = capacity
        self._backend = backend
        self._limit = None if capacity is None else max(capacity - device.context_bytes, 0)
        self._need = 0

    def start(self) -> None:
        self._backend.set_device(self.device.index or 0)
        self._backend.empty_cache()
        if self._limit is not None and self.device.total_bytes:
            self._backend.set_per_process_memory_fraction(self._limit / self.device.total_bytes)
        self._backend.reset_peak_memory_stats()

    def reset(self) -> None:
        self._need = max(self._need, self._peaks()[2])
        self._backend.reset_peak_memory_stats()

    def read(self) -> Memory:
        allocated, reserved, need = self._peaks()
        return Memory(
            source=MEASURED,
            required_bytes=max(self._need, need) + self.device.context_bytes,
            peak_allocated_bytes=allocated,
            peak_reserved_bytes=reserved,
        )

    def crowded(self, others: int | None) -> bool:
        """Whether other processes may be why memory ran out, rather than the capacity."""
        try:
            free, total = self._backend.mem_get_info()
        except RuntimeError:
            return True
        outside = total - free - self._backend.memory_reserved()
        if self._limit is not None and self._limit + outside <= total:
            return False  # all that the cap allows was there to be had
        return (others or 0) > _IDLE or outside > self.device.context_bytes + _CONTEXT_GROWTH

    def _peaks(self) -> tuple[int, int, int]:
        """Allocated, reserved, and what could not have been given back under pressure."""
        self._backend.synchronize()
        stats = self._backend.memory_stats()
        allocated, reserved = (
            stats.get(f"{n}_bytes.all.peak", 0) for n in ("allocated", "reserved")
        )
        pinned = allocated + stats.get("inactive_split_bytes.all.peak", reserved)
        return allocated, reserved, min(reserved, pinned)
