"""What was decided for one workload on one target."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .result import Memory, Outcome, Result, Word
from .workload import Workload


class Verdict(Word):
    FITS = "fits"
    HEALED = "healed"
    TOO_BIG = "too_big"
    UNSUPPORTED = "unsupported"
    INVALID = "invalid"
    UNKNOWN = "unknown"


SKIPS = (Verdict.TOO_BIG, Verdict.UNSUPPORTED)


@dataclass(frozen=True)
class Attempt:
    workload: Workload
    strategy: str
    result: Result
    tight: bool = False
    """It completed, but left less than the headroom free."""

    @property
    def passed(self) -> bool:
        return self.result.outcome is Outcome.OK and not self.tight

    @property
    def takes_tokens(self) -> bool:
        """Whether ``seq_len`` has any bearing on the workload."""
        model = self.result.model
        stated = self.workload.seq_len is not None and self.workload.inputs is not None
        return stated or model is None or model.modality in ("text", "multimodal")

    def describe(self) -> dict[str, Any]:
        memory = self.result.memory
        return {
            "workload": self.workload.replace(**self.result.defaults).describe(),
            "result": str(self.result.outcome),
            "peak_allocated_bytes": memory and memory.peak_allocated_bytes,
            "nonfinite": self.result.nonfinite,
            "tight": self.tight,
            "takes_tokens": self.takes_tokens,
            "strategy": self.strategy,
            "source": self.result.source,
            "message": self.result.message,
            **_need(memory),
        }


@dataclass(frozen=True, kw_only=True)
class Decision:
    """The answer of ``check()``: one case of the JSON report."""

    target: str
    verdict: Verdict
    reason: str
    source: str
    cached: bool = False
    requested: Workload
    effective: Workload
    capacity_bytes: int | None = None
    memory: Memory | None = None
    attempts: tuple[Attempt, ...] = ()
    notes: tuple[str, ...] = ()
    nonfinite: str | None = None
    """Where the effective workload gave values that are not finite, if it did."""
    changes: Mapping[str, Any] = field(default_factory=dict)
    """The fields that healing changed, with their new values."""

    @property
    def required_bytes(self) -> int | None:
        """The smallest device that the effective workload fits, loading and context included."""
        return self.memory.required_bytes if self.memory else None

    @property
    def peak_allocated_bytes(self) -> int | None:
        return self.memory.peak_allocated_bytes if self.memory else None

    @property
    def peak_reserved_bytes(self) -> int | None:
        return self.memory.peak_reserved_bytes if self.memory else None

    @property
    def breakdown(self) -> Mapping[str, int]:
        """Bytes at the allocated peak, by what they hold."""
        return self.memory.breakdown if self.memory else {}

    @property
    def phases(self) -> Mapping[str, int]:
        """The allocated peak of each phase."""
        return self.memory.phases if self.memory else {}

    @property
    def peak_module(self) -> str | None:
        return self.memory.peak_module if self.memory else None

    def describe(self) -> dict[str, Any]:
        """The decision as plain JSON data."""
        return {
            "target": self.target,
            "verdict": str(self.verdict),
            "reason": self.reason,
            "source": self.source,
            "cached": self.cached,
            "requested": self.requested.describe(),
            "effective": self.effective.describe(),
            "nonfinite": self.nonfinite,
            "changed": list(self.changes),
            "peak_allocated_bytes": self.peak_allocated_bytes,
            "peak_reserved_bytes": self.peak_reserved_bytes,
            **_need(self.memory),
            "capacity_bytes": self.capacity_bytes,
            "breakdown": dict(self.breakdown),
            "phases": dict(self.phases),
            "peak_module": self.peak_module,
            "timeline": list(self.memory.timeline) if self.memory else [],
            "notes": list(self.notes),
            "attempts": [attempt.describe() for attempt in self.attempts],
        }


def _need(memory: Memory | None) -> dict[str, Any]:
    return {
        "required_bytes": memory and memory.required_bytes,
        "required_source": memory and memory.source,
        "required_is_lower_bound": bool(memory and memory.at_least),
    }
