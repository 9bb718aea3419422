"""A meter that starts when a test imports torch, and never imports it first."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import TYPE_CHECKING, Any

from .._core.device import Device

if TYPE_CHECKING:
    from .._engine.meters import Meter


class Gauge:
    """Until torch is there, every reading is zero."""

    def __init__(self, device: Callable[[], Device]) -> None:
        self._device = device
        self._meter: Meter | None = None
        self._running = contextlib.ExitStack()

    def start(self) -> None:
        self.stop()
        if sys.modules.get("torch") is not None:
            self._begin()
        else:
            hook = _AfterImport(self._begin)
            sys.meta_path.insert(0, hook)
            self._running.callback(hook.remove)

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
        from .._engine.meters import meter_for

        device = self._device()
        kind = device.torch_device.partition(":")[0]
        self._meter = self._meter or meter_for(kind, device.context_bytes)
        self._running.enter_context(self._meter.running())
        self._meter.restart()


class _AfterImport:
    """An import hook that calls back once torch has loaded."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._armed = True

    def remove(self) -> None:
        self._armed = False
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != "torch" or not self._armed:
            return None
        self._armed = False
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._armed = True
        loader: Any = spec and spec.loader
        if loader is not None:
            execute = loader.exec_module

            def execute_then_call(module: Any) -> None:
                del loader.exec_module
                execute(module)
                if self._armed:
                    self._callback()

            loader.exec_module = execute_then_call
        return spec
