"""Taking a device for real dry runs, and giving it back before a test needs it."""

from __future__ import annotations

import os
import sys
import time
from typing import TYPE_CHECKING

import psutil

from ..._core.device import Device, Target
from ..._core.hardware import nvml
from ..._core.protocol import Conditions
from ..._core.result import Result
from ..._core.units import MIB
from ..._core.workload import Workload
from ..prober import Prober

if TYPE_CHECKING:  # it imports filelock, which a run without xdist does not need
    from .device_queue import DeviceQueue

_RETURN_SECONDS = 10.0
_NOISE = 64 * MIB


class DeviceLease:
    """Holds a device from a workload's first real dry run until ``release``.

    With a ``queue``, no other process of the run uses it, so running out of memory is evidence.
    """

    def __init__(self, prober: Prober, queue: DeviceQueue | None = None) -> None:
        self._prober = prober
        self._queue = queue
        self._leased: Device | None = None
        self._held_before: dict[str | None, int | None] = {}

    def measure(self, workload: Workload, target: Target) -> Result:
        """Dry-run a workload on the device, which is taken only if no result is stored."""

        def take_device() -> Conditions:
            if self._queue and not self._leased:
                count = target.count if workload.parallel else 1
                self._leased = self._queue.acquire(target, "a dry run", 0, count, exclusive=True)[0]
            device = self._leased or target.device
            if device.kind == "cuda" and device.uuid not in self._held_before:
                self._held_before[device.uuid] = _held_on(device.uuid)
            held = self._held_before.get(device.uuid)
            own = _own_contexts(device) if held else 0
            return Conditions(device, held and max(held - own, 0), own)

        return self._prober.measure(workload, target, take_device)

    def release(self) -> None:
        """End the worker on the card, and wait a while for the driver to free what it held."""
        self._prober.release_card()
        deadline = time.monotonic() + _RETURN_SECONDS
        while self._held_before:
            uuid, before = self._held_before.popitem()
            while before is not None and time.monotonic() < deadline:
                if (_held_on(uuid) or 0) <= before + _NOISE:
                    break
                time.sleep(0.05)
        if self._queue and self._leased:
            self._leased = None
            self._queue.release()


def _own_contexts(device: Device) -> int:
    """Return what the contexts of pytest and its xdist workers take on a card.

    Their tensors count as another's, since the test may not have to share the card with those.
    """
    process = psutil.Process()
    root = (process.parent() if "PYTEST_XDIST_WORKER" in os.environ else None) or process
    own = {process.pid, *(child.pid for child in root.children() if root is not process)}
    count = sum(user.pid in own and user.uuid == device.uuid for user in nvml.card_users())
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if not count and cuda and cuda.is_initialized():  # NVML may give the host's process ids
        count = int(cuda.max_memory_reserved(device.index) > 0)
    return count * device.context_bytes


def _held_on(uuid: str | None) -> int | None:
    card = nvml.read_driver().card(uuid)
    return card.used_bytes if card else None
