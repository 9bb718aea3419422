"""NVIDIA cards as the driver lists them. Asking NVML creates no CUDA context."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..units import format_size

_T = TypeVar("_T")


@dataclass(frozen=True)
class Card:
    """One card as NVML lists it. A figure that NVML refuses is ``None``."""

    uuid: str | None
    name: str | None
    free_bytes: int | None
    used_bytes: int | None
    """Held by processes; the driver's own reserve is left out."""


@dataclass(frozen=True)
class CardUser:
    """One process on one card."""

    pid: int
    index: int
    uuid: str
    used_bytes: int | None


@dataclass(frozen=True)
class Driver:
    """NVIDIA's driver and its cards. ``read_driver`` makes it."""

    version: str | None = None
    cards: tuple[Card, ...] = ()

    def card(self, uuid: str | None) -> Card | None:
        """Return the card with this UUID. NVML's indices need not be CUDA's."""
        return next((card for card in self.cards if uuid and card.uuid == uuid), None)


def read_driver() -> Driver:
    """Return the driver and all its cards, visible or not. With no driver, both are empty."""
    import pynvml

    def ask(query: Callable[..., _T], *arguments: object) -> _T | None:
        try:
            return query(*arguments)
        except pynvml.NVMLError:  # MIG parents and unified-memory cards refuse some queries
            return None

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return Driver()
    try:
        cards = []
        for index in range(ask(pynvml.nvmlDeviceGetCount) or 0):
            handle = ask(pynvml.nvmlDeviceGetHandleByIndex, index)
            if handle is None:
                cards.append(Card(None, None, None, None))
                continue
            memory = ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
            uuid, name = (
                ask(pynvml.nvmlDeviceGetUUID, handle),
                ask(pynvml.nvmlDeviceGetName, handle),
            )
            cards.append(Card(uuid, name, memory and memory.free, memory and memory.used))
        return Driver(ask(pynvml.nvmlSystemGetDriverVersion), tuple(cards))
    finally:
        ask(pynvml.nvmlShutdown)


def other_processes() -> list[str]:
    """Return who else holds memory on any card, in words."""
    return [
        f"process {user.pid} ({format_size(user.used_bytes)} on card {user.index})"
        for user in card_users()
        if user.pid != os.getpid()
    ]


def card_users() -> list[CardUser]:
    """Return the processes on each card. In a container, their ids may be those of the host."""
    import pynvml

    found = []
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        try:
            for index in range(pynvml.nvmlDeviceGetCount()):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                uuid = pynvml.nvmlDeviceGetUUID(handle)
                found += [
                    CardUser(process.pid, index, uuid, process.usedGpuMemory)
                    for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
                ]
        finally:
            pynvml.nvmlShutdown()
    return found


def visible(cards: Sequence[Card], setting: str | None) -> list[Card]:
    """Apply ``CUDA_VISIBLE_DEVICES`` as CUDA does.

    An entry that names no card ends the list, and a repeated one empties it. A MIG identifier
    stands for a slice of which NVML's list says nothing.
    """
    if setting is None:
        return list(cards)
    entries = [entry.strip() for entry in setting.split(",")]
    chosen: list[Card] = []
    for position, entry in enumerate(entries):
        if entry.startswith("MIG-") and cards:
            matches = [Card(entry, "MIG slice", None, None)]
        elif entry.startswith("GPU-"):
            matches = [card for card in cards if (card.uuid or "").startswith(entry)]
        else:
            index = re.match(r"\+?\d+", entry)
            matches = list(cards[int(index[0]) : int(index[0]) + 1]) if index else []
        if len(matches) != 1:
            break
        if entry in entries[:position]:
            return []
        chosen += matches
    return chosen
