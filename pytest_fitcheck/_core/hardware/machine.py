"""This machine and the catalogue, as the targets that workloads are decided for."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from ..device import Device, Hardware, Target
from . import host, profile
from .catalogue import catalogue, kind_of, parse_target


class Machine:
    """Looks up devices and targets. Each part of the profile is read when it is first needed.

    ``card_lines`` are those of ``fitcheck_cards``, and ``cap_bytes`` caps every target's capacity.
    """

    def __init__(
        self, inspect: profile.Inspect, card_lines: Sequence[str], cap_bytes: int | None
    ) -> None:
        self._inspect = inspect
        self._card_lines = card_lines
        self._cap_bytes = cap_bytes
        self._kinds: dict[str, str] = {}

    @functools.cached_property
    def hardware(self) -> Hardware:
        return profile.profile(self._inspect)

    @functools.cached_property
    def cards(self) -> dict[str, Device]:
        """The catalogue's cards and the user's, by alias."""
        return catalogue(self._card_lines)

    @functools.cached_property
    def optional_versions(self) -> dict[str, str | None]:
        """The installed release of each package that some workloads need."""
        names = ("peft", "bitsandbytes", "flash_attn", "kernels")
        return {name: profile.installed_version(name) for name in names}

    @property
    def device_kind(self) -> str:
        """The name under which this machine's recorded peaks are filed."""
        return self.kind_of(self.hardware.device)

    def forget_hardware(self) -> None:
        """Make the next look at ``hardware`` profile the machine again."""
        del self.hardware

    def kind_of(self, device: Device) -> str:
        """Return the name under which peaks on such a device are recorded."""
        if device.name not in self._kinds:
            self._kinds[device.name] = kind_of(device, self.cards)
        return self._kinds[device.name]

    def cards_like(self, device: Device, count: int) -> Sequence[Device]:
        """Return this machine's devices of the same model, and only free ones if those suffice.

        If fewer than ``count`` are of that model, return all its accelerators.
        """
        cards = self.hardware.accelerators if device.kind != "cpu" else (device,)
        model = device.name, device.total_bytes
        same = [card for card in cards if (card.name, card.total_bytes) == model]
        free = [card for card in same if card.index not in self.hardware.busy]
        return next((some for some in (free, same) if len(some) >= count), cards)

    def local_target(self, wanted: object = "any") -> Target:
        """Return this machine's accelerator, or its CPU if it has none or the CPU is ``wanted``."""
        device = self._cpu if wanted == "cpu" else self.hardware.device
        count = 1 if device.kind == "cpu" else self.hardware.count
        return Target(
            label=device.kind, device=device, count=count, local=True, cap_bytes=self._cap_bytes
        )

    def named_target(self, name: str) -> Target:
        """Return the target that ``--fitcheck-target`` names so. Raise ``InvalidInput`` if none."""
        if name.strip().lower() == "cpu":
            return self.local_target("cpu")
        return dataclasses.replace(parse_target(name, self.cards), cap_bytes=self._cap_bytes)

    @functools.cached_property
    def _cpu(self) -> Device:
        return host.profile_cpu()
