"""Measuring a test's own memory, in the pytest process, without changing what the test does."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Protocol

from ..._core import patches
from ..._core.backends import CARD_TYPES, module_of
from ..._core.errors import Unsupported
from ..._core.native import built_once, compile_c, find_compiler
from .. import torch_compat as compat


class Meter(Protocol):
    """Reads how much memory the tensors of this process take on one type of device."""

    def running(self) -> contextlib.AbstractContextManager[object]:
        """Return the context in which the test must run for its peak to be seen."""

    def restart(self) -> None:
        """Start measuring a new peak, relative to what is allocated now."""

    def peak(self) -> int:
        """Return the most bytes that one device has held beyond those at the last restart."""

    def live(self) -> int:
        """Return the bytes that are allocated now, on all devices together."""

    def resident(self) -> dict[int, int]:
        """Return the bytes that other processes cannot use because of this one, by device index."""


def meter_for(device_type: str, context_bytes: int) -> Meter:
    """Return a device's meter. Raise ``Unsupported`` with the cause if it has none."""
    if device_type in CARD_TYPES:
        return CounterMeter(module_of(device_type), device_type, context_bytes)
    if device_type != "cpu":
        raise Unsupported(f"{device_type} has no peak counter")
    return CpuMeter()


class CpuMeter:
    """Reads the counters of ``cpu_counter.c``, which it compiles and loads.

    Counting in a dispatch mode instead would change the test's results and what profilers see.
    """

    def __init__(self) -> None:
        source, compiler = Path(__file__).with_name("cpu_counter.c"), find_compiler()
        options = ("-O2", "-shared", "-pthread", str(source), "-ldl", "-o", "counter.so")
        folder = built_once(
            "cpu-counter", [source], lambda draft: compile_c(compiler, draft, *options)
        )
        library = ctypes.CDLL(str(folder / "counter.so"))
        if not library.start_counting():
            raise Unsupported("this build of torch gives no way to count its allocations")
        self._live = ctypes.c_int64.in_dll(library, "live_bytes")
        self._peak = ctypes.c_int64.in_dll(library, "peak_bytes")
        self._base = 0

    def running(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def restart(self) -> None:
        self._base = self._peak.value = self.live()

    def peak(self) -> int:
        return self._peak.value - self._base

    def live(self) -> int:
        return self._live.value

    def resident(self) -> dict[int, int]:
        return {0: self.live()}


class CounterMeter:
    """Reads torch's own counters for a card, without ever initialising one.

    It also reads the peak just before the test resets it, so that no peak is lost.
    """

    def __init__(self, backend: ModuleType, device_type: str, context_bytes: int) -> None:
        self._backend = backend
        self._device_type = device_type
        self._context_bytes = context_bytes
        self._base: dict[int, int] = {}
        self._peak = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        def read_then_reset(
            reset: Callable[..., object], *args: object, **kwargs: object
        ) -> object:
            self.peak()
            return reset(*args, **kwargs)

        resets = compat.peak_resets(self._device_type)
        with patches.patched({each: patches.around(each, read_then_reset) for each in resets}):
            yield

    def restart(self) -> None:
        self._base = self._read("memory_allocated")
        for index, reserved in self._read("memory_reserved").items():
            if reserved or self._backend.max_memory_allocated(index):
                self._backend.reset_peak_memory_stats(index)
        self._peak = 0

    def peak(self) -> int:
        for index, size in self._read("max_memory_allocated").items():
            self._peak = max(self._peak, size - self._base.get(index, 0))
        return self._peak

    def live(self) -> int:
        return sum(self._read("memory_allocated").values())

    def resident(self) -> dict[int, int]:
        used = self._read("max_memory_reserved")
        reserved = self._read("memory_reserved")
        return {
            index: size + self._context_bytes for index, size in reserved.items() if used[index]
        }

    def _read(self, counter: str) -> dict[int, int]:
        count = self._backend.device_count() if self._backend.is_initialized() else 0
        return {index: getattr(self._backend, counter)(index) for index in range(count)}
