"""The cards that ``--fitcheck-target`` can name.

``cards.csv`` gives each card's memory as torch reports it, which is NVML's total less the
driver's reserve. A context size is what the process held beyond torch's counters in the
out-of-memory message at ``memory_source``.
"""

from __future__ import annotations

import csv
import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ..device import Device, Target, nvidia_bf16
from ..errors import InvalidInput, unknown_name
from ..units import MIB, parse_size

_KEYS = ("memory", "capability", "context", "kind", "architecture")
_EXAMPLE = "as in 'my-card: memory=24GiB capability=8.9'"


class UnknownCard(InvalidInput):
    """No card of the catalogue, nor of ``fitcheck_cards``, has this name."""


def catalogue(extra: Iterable[str] = ()) -> dict[str, Device]:
    """Return the built-in cards by alias, extended or overridden by ``fitcheck_cards`` lines."""
    cards = dict(_built_in())
    cards.update(_parse_card(line) for line in extra)
    return {alias: with_context(card) for alias, card in cards.items()}


def parse_target(text: str, cards: Mapping[str, Device]) -> Target:
    """Return the target that ``t4``, ``2xt4`` or a card's full name stands for.

    Raise ``UnknownCard`` if no card has the name, and ``InvalidInput`` for another mistake.
    """
    label = text.strip().lower()
    several = None if label in cards else re.fullmatch(r"(\d+)\s*x\s*(.+)", label)
    count, name = (int(several[1]), several[2]) if several else (1, label)
    names = {form.lower(): card for card in cards.values() for form in (card.name, card.short_name)}
    card = cards.get(name) or names.get(name)
    if card is None:
        sizes = [alias for alias in cards if alias.startswith(f"{name}-")]
        if len(sizes) > 1:
            raise InvalidInput(f"card {name!r} comes in several sizes: {' or '.join(sizes)}")
        raise UnknownCard(str(unknown_name("card", name, [*cards, "cpu"])))
    if count < 1:
        raise InvalidInput(f"target {text!r} has no cards")
    return Target(label=label, device=card, count=count)


def is_card(device: Device, card: Device) -> bool:
    """Return whether a real device is a catalogue's card. Names are matched by whole words.

    The words of a form factor or a memory size may differ, so the memory has to agree instead.
    """

    def model(name: str) -> set[str]:
        words = re.findall(r"[a-z0-9]+", name.lower())
        return {
            w for w in words if not re.fullmatch(r"\d+gb|sxm\d?|pcie|hbm\w*|nvidia|tesla|amd", w)
        }

    sizes = device.total_bytes, card.total_bytes
    alike = not (sizes[0] and sizes[1]) or abs(sizes[0] - sizes[1]) < 0.1 * sizes[1]
    return device.kind == card.kind and model(card.name) == model(device.name) and alike


def kind_of(device: Device, cards: Mapping[str, Device]) -> str:
    """Return the name that peaks are recorded under: ``cpu``, an alias, or the device's own."""
    if device.kind == "cpu":
        return "cpu"
    return next((alias for alias, card in cards.items() if is_card(device, card)), device.name)


def with_context(device: Device) -> Device:
    """Give a card the context size on record for it, or for the nearest compute capability."""
    if device.context_bytes or device.kind not in ("cuda", "rocm"):
        return device
    newest = (99, 0)  # an AMD card has no figure on record, and gets the newest NVIDIA card's

    def distance(card: Device) -> tuple[bool, int, int]:
        ours, theirs = device.compute_capability or newest, card.compute_capability or newest
        gap = abs((ours[0] - theirs[0]) * 10 + ours[1] - theirs[1])
        return card.name != device.name, gap, -card.context_bytes

    nearest = min((card for card in _built_in().values() if card.context_bytes), key=distance)
    return dataclasses.replace(device, context_bytes=nearest.context_bytes)


@functools.cache
def _built_in() -> dict[str, Device]:
    with Path(__file__).with_name("cards.csv").open(encoding="utf-8", newline="") as stream:
        rows = list(csv.DictReader(stream))
    return {
        alias: _card(
            row["name"], row, int(row["total_mib"]) * MIB, int(row["context_mib"] or 0) * MIB
        )
        for row in rows
        for alias in row["aliases"].split()
    }


def _parse_card(line: str) -> tuple[str, Device]:
    name, colon, rest = (part.strip() for part in line.partition(":"))
    pairs = [word.partition("=") for word in rest.replace(",", " ").split()]
    if not (name and colon and all(equals for _, equals, _ in pairs)):
        raise InvalidInput(f"cannot read card {line!r}; write it {_EXAMPLE}")
    values = {"kind": "cuda"} | {key: value for key, _, value in pairs}
    for key in values:
        if key not in _KEYS:
            raise unknown_name(f"setting of card {name}", key, _KEYS)
    if values["kind"] not in ("cuda", "rocm"):
        raise unknown_name(f"kind of card {name}", values["kind"], ("cuda", "rocm"))
    lacks_capability = not re.fullmatch(r"\d+\.\d", values.get("capability", ""))
    if "memory" not in values or (values["kind"] == "cuda" and lacks_capability):
        raise InvalidInput(f"card {name} needs its memory and compute capability, {_EXAMPLE}")
    context = parse_size(values["context"]) if "context" in values else 0
    return name.lower(), _card(name, values, parse_size(values["memory"]), context)


def _card(name: str, values: Mapping[str, str], total: int, context: int) -> Device:
    capability = None
    if values["kind"] == "cuda":
        major, minor = values["capability"].split(".")
        capability = int(major), int(minor)
    return Device(
        kind=values["kind"],
        name=name,
        total_bytes=total,
        context_bytes=context,
        compute_capability=capability,
        bf16=nvidia_bf16(capability) if capability else "native",
        architecture=values.get("architecture") or None,
    )
