"""Choosing when a process for tests is replaced, so that later passes can serve other cards.

Once a test has asked for a fact of the card, every later pass of its process depends on that fact.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from .._core.device import Target
from .._core.recording import Recording
from .body_states import fact_of

# A new process imports and sets up again. That may take so many seconds, and such a share more.
_FREE_SECONDS, _SHARE = 10.0, 0.2


class Renewal:
    """Decides for one child. ``targets`` are a plan's, in the order in which it takes them."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets, self._credit = list(targets), _FREE_SECONDS
        self._replaced_seconds = math.inf
        self.process_starts()

    def process_starts(self) -> None:
        self._first_seconds, self._has_asked, self._has_values = 0.0, False, False
        self._earlier_seconds, self._replaced_seconds = self._replaced_seconds, math.inf

    def pass_ends(self, target: Target, recording: Recording, seconds: float) -> None:
        asked = recording.findings.asked if recording.findings else ()
        self._has_values |= bool(recording.body and recording.body.may_have_left_values)
        later = self._targets[[*self._targets, target].index(target) + 1 :]
        self._has_asked |= any(fact_of(f, t) != fact_of(f, target) for f in asked for t in later)
        self._first_seconds = self._first_seconds or seconds
        self._credit += _SHARE * seconds

    def take(self) -> bool:
        """Return whether to replace the process now.

        Its first pass tells what that costs, or that of the one which it replaced, since a first
        test may be slow by itself.
        """
        cost = min(self._first_seconds, self._earlier_seconds)
        if is_worthwhile := self._has_asked and cost <= self._credit and not self._has_values:
            self._credit -= cost
            self._replaced_seconds, self._has_asked = self._first_seconds, False
        return is_worthwhile
