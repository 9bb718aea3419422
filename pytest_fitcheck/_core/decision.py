"""What was decided for one workload on one target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .result import Memory, StrEnum
from .workload import Workload


class Verdict(StrEnum):
    FITS = "fits"
    HEALED = "healed"
    TOO_BIG = "too_big"
    UNSUPPORTED = "unsupported"
    INVALID = "invalid"
    UNKNOWN = "unknown"


SKIPS = (Verdict.TOO_BIG, Verdict.UNSUPPORTED)


@dataclass(frozen=True, kw_only=True)
class _Need:
    required_bytes: int | None = None
    """The smallest device that the workload fits, loading and context included."""
    required_source: str | None = None
    required_is_lower_bound: bool = False
    peak_allocated_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Attempt(_Need):
    """One dry run behind a decision."""

    workload: Workload
    result: str
    """``ok``, ``oom``, ``unsupported``, ``invalid`` or ``unknown``."""
    strategy: str
    source: str
    message: str
    tight: bool
    """It completed, but left less than the headroom free."""
    takes_tokens: bool
    """Whether ``seq_len`` has any bearing on the workload."""
    nonfinite: str | None
    engine: str | None = None


@dataclass(frozen=True, kw_only=True)
class Decision(_Need):
    """The answer of ``check()``: one case of the JSON report.

    Its figures are those of the effective workload.
    """

    target: str
    verdict: Verdict
    reason: str
    source: str
    cached: bool = False
    requested: Workload
    effective: Workload
    changes: Mapping[str, Any] = field(default_factory=dict)
    """The fields that healing changed, with their new values."""
    nonfinite: str | None = None
    """Where a real dry run gave values that are not finite, if it did."""
    capacity_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    breakdown: Mapping[str, int] = field(default_factory=dict)
    """Bytes at the allocated peak, by what they hold."""
    phases: Mapping[str, int] = field(default_factory=dict)
    """The allocated peak of each phase."""
    peak_module: str | None = None
    timeline: Sequence[Sequence[int]] = field(default=(), repr=False)
    notes: tuple[str, ...] = ()
    attempts: tuple[Attempt, ...] = field(default=(), repr=False)
    engine: str | None = None
    """``meta``, ``virtual`` or ``device``; ``None`` for a declared or recorded figure."""

    def describe(self) -> dict[str, Any]:
        """The decision as plain JSON data."""
        effective = self.effective.describe()
        return {"target": self.target, "verdict": self.verdict, **vars(self)} | {
            "verdict": str(self.verdict),
            "requested": self.requested.describe(),
            "effective": effective,
            "changes": {name: effective[name] for name in self.changes},
            "breakdown": dict(self.breakdown),
            "phases": dict(self.phases),
            "timeline": list(self.timeline),
            "notes": list(self.notes),
            "attempts": [vars(a) | {"workload": a.workload.describe()} for a in self.attempts],
        }


def need(memory: Memory | None) -> dict[str, Any]:
    """The fields of an attempt that come from its memory."""
    if memory is None:
        return {}
    return {
        "required_bytes": memory.required_bytes,
        "required_source": memory.source,
        "required_is_lower_bound": memory.at_least,
        "peak_allocated_bytes": memory.peak_allocated_bytes,
    }


def figures(memory: Memory | None) -> dict[str, Any]:
    """The fields of a decision that come from its memory."""
    names = ("peak_reserved_bytes", "breakdown", "phases", "peak_module", "timeline")
    return need(memory) | {name: getattr(memory, name) for name in names if memory}
