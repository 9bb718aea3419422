"""Choosing when a process for tests is replaced, so that later passes can serve other cards.

Once a test has asked for a fact of the card, every later pass of its process depends on that fact.
"""

from __future__ import annotations

from collections.abc import Sequence

from .._core.device import Target
from .._core.findings import Findings
from .body_states import fact_of

_LEAST_SECONDS = 1.0


class LostSharing:
    """Counts for one process. ``later`` are the targets that the plan has yet to come to."""

    def __init__(self, target: Target, later: Sequence[Target]) -> None:
        self._target, self._later = target, later
        self._asked: set[str] = set()
        self._start_seconds = self._lost_seconds = 0.0

    def add(self, findings: Findings, seconds: float) -> None:
        """Count a pass once for each card that it would have served in a new process."""
        self._start_seconds = self._start_seconds or max(seconds, _LEAST_SECONDS)
        self._asked.update(findings.asked)
        for other in self._later:
            differing = {f for f in self._asked | {*findings.used} if not self._agrees(f, other)}
            if differing and differing.isdisjoint([*findings.asked, *findings.used]):
                self._lost_seconds += seconds

    def outweighs_a_start(self) -> bool:
        """Return whether more has been lost than the first pass took, with all that it imported."""
        return self._lost_seconds > self._start_seconds

    def _agrees(self, fact: str, other: Target) -> bool:
        return fact_of(fact, other) == fact_of(fact, self._target)
