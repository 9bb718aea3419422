"""Waiting for this process's share of the host's devices."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..._core.device import Device, Target
from ..._core.hardware.machine import Machine
from ..prober import Progress
from .ledger import Ledger
from .sharing import Claim


class DeviceQueue:
    """Grants memory on devices to tests and real dry runs, in turn with other xdist workers."""

    def __init__(self, machine: Machine, ledger: Ledger, wait: float, progress: Progress) -> None:
        self._machine = machine
        self._ledger = ledger
        self._wait = wait
        self._progress = progress

    def acquire(
        self, target: Target, activity: str, size: int, count: int, *, exclusive: bool
    ) -> Sequence[Device]:
        """Wait for ``size`` bytes on each of ``count`` devices, and return those devices.

        Raise ``WaitExpired`` if they do not come free in time.
        """
        cards = {_key(card): card for card in self._machine.cards_like(target.device, count)}
        claim = Claim(dict.fromkeys(cards, target.capacity_bytes or 0), size, count, exclusive)

        def tick(seconds: float) -> None:
            self._progress(f"waiting for memory for {activity}", seconds)

        try:
            return [cards[key] for key in self._ledger.acquire(claim, activity, self._wait, tick)]
        finally:
            self._progress(None, 0)

    def release(self, resident: Mapping[int, int] | None = None) -> None:
        """End the share. ``resident`` has the bytes that stay on each device index, if known."""
        if resident is None:
            self._ledger.release()
            return
        hardware = self._machine.hardware
        cards = hardware.accelerators or (hardware.cpu,)
        self._ledger.release({_key(card): resident.get(card.index or 0, 0) for card in cards})

    def note_activity(self, activity: str) -> None:
        """Tell the others that this process is running a test which needs no share."""
        self._ledger.note_activity(activity)

    def holders(self) -> list[str]:
        """Return the other processes that hold memory, in words."""
        return self._ledger.holders()


def _key(device: Device) -> str:
    """Return a device's name in the ledger. Workers may see one card under different indices."""
    return device.uuid or device.torch_device
