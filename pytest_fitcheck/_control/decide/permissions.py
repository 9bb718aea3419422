"""Which fields healing may change."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from ..._core.fields import HEALABLE
from ..._core.result import ModelProfile
from ..._core.workload import Workload, training

_EVERY_FIELD = frozenset(HEALABLE)
SAFE = frozenset({"batch_size", "gradient_checkpointing"})
# Fields that change along with another, and need no permission of their own.
_FOLLOWS = {"grad_accum": "batch_size", "compute_dtype": "precision"}


@dataclass(frozen=True)
class Permissions:
    """A ``heal`` value, and the limits that the test itself puts on it."""

    heal: bool | str | Collection[str] = "safe"
    takes_fit: bool = True
    """Whether the test takes the ``fit`` fixture."""
    reachable: frozenset[str] = _EVERY_FIELD
    """The fields whose healed value the test would see, through its arguments or ``fit``."""
    blocked: str = ""
    """Why this test is never healed, whatever its mark says. Empty if it can be."""
    unsafe: Callable[[], Mapping[str, str]] = dict
    """Returns the ``SAFE`` fields that are unsafe here, each with why. It may cost a dry run."""

    def named(self) -> frozenset[str]:
        """Return the fields that ``heal`` lists by name and that would reach the test."""
        if self.blocked or isinstance(self.heal, bool | str):
            return frozenset()
        return frozenset(self.heal) & self.reachable

    def allowed(self, workload: Workload, model: ModelProfile | None) -> frozenset[str]:
        """Return the fields that healing may change in this workload."""
        if self.blocked:
            return frozenset()
        if self.heal is True:  # a test that compiles is there to test compiling
            return self.reachable - {"compile"}
        if self.heal == "safe" and self.takes_fit:
            return safe_fields(workload, model) & self.reachable
        return self.named()


EVERYTHING = Permissions(HEALABLE)


def safe_fields(workload: Workload, model: ModelProfile | None) -> frozenset[str]:
    """Return the fields whose change may keep what the test computes. A safety check confirms it.

    Batch norm's statistics change with a split batch, and a checkpoint updates them twice.
    """
    return SAFE if training(workload) and not (model and model.has_batch_norm) else frozenset()


def permissions_needed(fields: Iterable[str]) -> list[str]:
    """Return the names that ``heal`` has to list for these fields to change."""
    needed = {_FOLLOWS.get(name, name) for name in fields}
    return [name for name in HEALABLE if name in needed]
