"""Capping a card's own allocator for a dry run, and reading its counters."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import re
from collections.abc import Iterator, Sequence
from types import ModuleType

from ..._core.allocator.replay import replay
from ..._core.allocator.trace import CATEGORIES
from ..._core.device import Device
from ..._core.recording import Shortage
from ..._core.result import Memory, source_of
from ..._core.units import parse_size
from ..._ml import torch_compat as compat
from ..._ml.models.libraries import drop_quantization_tables
from ..._ml.tracing.history import History
from ..._ml.tracing.releases import installed_runtime

_ASKED_FOR = re.compile(r"Tried to allocate ([\d.]+ [KMG]iB)")
_FULL_CARD = re.compile(r"\b[GNX]PU (\d+)")


@dataclasses.dataclass(frozen=True)
class OtherUsers:
    """What else holds a card's memory as a dry run starts."""

    foreign_bytes: int | None = None
    """What processes outside this pytest run hold, if that is known."""
    own_bytes: int = 0
    """The contexts of this run's other processes."""
    free_ram: int | None = None
    """For a card whose memory is the system's RAM: all that the dry run may take."""


class Counters:
    """Caps some cards' allocators and reads their peaks.

    ``backend`` is ``torch.cuda`` or its like. ``cards`` has the indices, by default the device's.
    """

    def __init__(
        self,
        backend: ModuleType,
        device: Device,
        capacity: int | None,
        others: OtherUsers | None = None,
        cards: Sequence[int] = (),
    ) -> None:
        self._cards = cards or [device.index or 0]
        self._others = others or OtherUsers()
        self.device = device
        self.capacity = capacity
        self._backend = backend
        self._limit = None if capacity is None else max(capacity - device.context_bytes, 0)
        self._needs: dict[int, int] = {}
        self._histories: dict[int, History] = {}

    def clear(self) -> int:
        """Free what earlier dry runs left on the cards, and return the bytes that stay."""
        drop_quantization_tables()
        gc.collect()
        compat.drop_blas_workspaces(self._backend)
        self._backend.empty_cache()
        return sum(map(self._backend.memory_reserved, self._cards))

    @contextlib.contextmanager
    def counting(self) -> Iterator[list[History]]:
        """Apply the cap, and record the allocations of a run that starts on empty cards."""
        total = self.device.total_bytes
        limits = [size for size in (self._limit, self._others.free_ram) if size is not None]
        share = min(limits) / total if limits and total else 1.0
        self._backend.set_device(self._cards[0])
        for index in self._cards:
            self._backend.set_per_process_memory_fraction(min(share, 1.0), index)
        self.clear()
        self._needs = dict.fromkeys(self._cards, 0)
        self._histories = {index: History(self._backend, index) for index in self._cards}
        with contextlib.ExitStack() as stack:
            for index, history in self._histories.items():
                self._backend.reset_peak_memory_stats(index)
                stack.enter_context(history.recording())
            yield list(self._histories.values())

    def reset(self) -> None:
        """Reset the peak counters before the last step, remembering the need so far."""
        for index, history in self._histories.items():
            self._needs[index] = max(self._needs[index], self._peaks(index)[2])
            history.mark_last_step()
            self._backend.reset_peak_memory_stats(index)

    def read(self, engine: str) -> Memory:
        """Return the fullest card's peaks, with the need and breakdown that its history gives."""
        each = (self._read(index, engine) for index in self._cards)
        return max(each, key=lambda memory: memory.required_bytes)

    def _read(self, index: int, engine: str) -> Memory:
        allocated, reserved, need = self._peaks(index)
        need = max(self._needs[index], need) + self.device.context_bytes
        memory = Memory(source=source_of(engine), engine=engine, required_bytes=need)
        if (trace := self._histories[index].trace()) and allocated:
            memory = replay(trace, installed_runtime(self.device), self.capacity, engine)
            breakdown = {**memory.breakdown, "cached_free": reserved - allocated}
            # The replay may round blocks differently, so make the parts add up to the real peak.
            largest = max(CATEGORIES, key=breakdown.__getitem__)
            breakdown[largest] += allocated - (memory.peak_allocated_bytes or 0)
            memory = dataclasses.replace(memory, breakdown=breakdown)
        return dataclasses.replace(
            memory,
            required_bytes=min(memory.required_bytes, self.capacity or memory.required_bytes),
            peak_allocated_bytes=allocated,
            peak_reserved_bytes=reserved,
        )

    def shortage(self, error: BaseException) -> Shortage:
        """Return the state of the card that has just raised an out-of-memory error."""
        named, asked = _FULL_CARD.search(str(error)), _ASKED_FOR.search(str(error))
        index = int(named[1]) if named and int(named[1]) in self._cards else self._cards[0]
        size = parse_size(asked[1]) if asked else 0
        try:
            free, total = self._backend.mem_get_info(index)
        except RuntimeError:
            return Shortage(asked=size, limit=self._limit)
        return Shortage(
            asked=size,
            limit=self._limit,
            free_ram=self._others.free_ram,
            reserved=self._backend.memory_reserved(index),
            free=free,
            total=total,
            contexts=self._others.own_bytes + self.device.context_bytes,
            foreign=self._others.foreign_bytes or 0,
        )

    def _peaks(self, index: int) -> tuple[int, int, int]:
        """Return the peak bytes allocated, reserved, and impossible to release under pressure."""
        self._backend.synchronize(index)
        stats = self._backend.memory_stats(index)
        allocated, reserved = (
            stats.get(f"{n}_bytes.all.peak", 0) for n in ("allocated", "reserved")
        )
        pinned = allocated + stats.get("inactive_split_bytes.all.peak", reserved)
        return allocated, reserved, min(reserved, pinned)
