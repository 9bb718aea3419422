"""Sharing a suite among the lanes of a fleet, one lane to a card."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from .._core.decision import SKIPS, Verdict

BEST_FIRST = (Verdict.INVALID, Verdict.FITS, Verdict.HEALED, Verdict.UNKNOWN, *SKIPS)


@dataclass(frozen=True)
class Lanes:
    tests: Mapping[str, Sequence[str]]
    """The tests of each card that has any, smallest card first."""
    unplaced: Sequence[str]
    """Tests that no card can run."""


def best_verdict(cases: Sequence[Mapping[str, Any]]) -> str:
    """A test's verdict on its best card. A mistake is one on every card."""
    return str(min((case["verdict"] for case in cases), key=BEST_FIRST.index))


def card_for(cases: Sequence[Mapping[str, Any]], cards: Sequence[str]) -> str | None:
    """The smallest of the ascending ``cards`` that runs a test unchanged, or else healed."""
    verdict = best_verdict(cases)
    able = [
        card for card in cards if any((c["target"], c["verdict"]) == (card, verdict) for c in cases)
    ]
    if verdict in SKIPS or not able:
        return None
    return able[0] if verdict in (Verdict.FITS, Verdict.HEALED) else able[-1]


def assign(tests: Mapping[str, Sequence[Mapping[str, Any]] | None], cards: Sequence[str]) -> Lanes:
    """Each test comes with its cases: none if it is unmarked, ``None`` if it was never judged.

    A test is never judged when a skip mark stops it first, as ``skipif(not has_gpu)`` does.
    """
    lanes: dict[str | None, list[str]] = {card: [] for card in (*cards, None)}
    for test, cases in sorted(tests.items()):
        lanes[cards[-1] if cases is None else card_for(cases, cards) if cases else cards[0]].append(
            test
        )
    return Lanes({card: lanes[card] for card in cards if lanes[card]}, lanes[None])
