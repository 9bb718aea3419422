"""A meter that starts when a test imports torch, and never imports it first."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..._core.after_import import when_torch_is_imported
from ..._core.device import Device
from ..._core.errors import Unsupported

if TYPE_CHECKING:
    from ..._ml.tracing.meters import Meter


class LazyMemoryMeter:
    """Measures a test's memory, as a ``Meter`` does. Readings are 0 until torch is imported."""

    def __init__(self, device: Callable[[], Device]) -> None:
        self.fault: str | None = None
        """Why nothing can be measured, once that is known."""
        self._device = device
        self._meter: Meter | None = None
        self._running = contextlib.ExitStack()

    def start(self) -> None:
        self.stop()
        if not self.fault:
            self._running.enter_context(when_torch_is_imported(self._begin))

    def stop(self) -> None:
        self._running.close()

    def restart(self) -> None:
        if self._meter:
            self._meter.restart()

    def peak(self) -> int:
        return self._meter.peak() if self._meter else 0

    def live(self) -> int:
        return self._meter.live() if self._meter else 0

    def resident(self) -> dict[int, int]:
        return self._meter.resident() if self._meter else {}

    def _begin(self) -> None:
        from ..._ml.tracing.meters import meter_for

        device = self._device()
        kind = device.torch_device.partition(":")[0]
        try:
            self._meter = self._meter or meter_for(kind, device.context_bytes)
        except Unsupported as error:
            self.fault = str(error)
            return
        self._running.enter_context(self._meter.running())
        self._meter.restart()
