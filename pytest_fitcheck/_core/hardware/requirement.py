"""Whether a machine has the device that a lane is meant to have."""

from __future__ import annotations

from collections.abc import Mapping

from ..backends import BACKENDS
from ..device import Device, Hardware
from ..errors import unknown_name
from .catalogue import UnknownCard, is_card, parse_target
from .support import serves

KINDS = ("gpu", *BACKENDS, "mps", "cpu")


def parse_requirement(text: str, cards: Mapping[str, Device]) -> str:
    """Return the value of ``--fitcheck-require``. Raise ``InvalidInput`` if it names no device."""
    wanted = text.strip().lower()
    if wanted not in KINDS:
        try:
            parse_target(wanted, cards)
        except UnknownCard:
            raise unknown_name("device", wanted, [*KINDS, *cards]) from None
    return wanted


def shortfall(wanted: str, hardware: Hardware, cards: Mapping[str, Device]) -> str | None:
    """Return whether the wanted device is absent or unusable, in words, or ``None`` if it works."""
    if wanted in KINDS:
        count, found = 1, [d for d in (*hardware.accelerators, hardware.cpu) if serves(d, wanted)]
    else:
        target = parse_target(wanted, cards)
        count, found = target.count, [c for c in hardware.accelerators if is_card(c, target.device)]
    if len(found) >= count:
        return None
    if hardware.unusable:
        return (
            f"{wanted} is required, and a device is present but unusable ({hardware.unusable[0]})"
        )
    has = ", ".join(card.name for card in hardware.accelerators) or "no accelerator"
    return f"{wanted} is required but absent: this machine has {has}"
