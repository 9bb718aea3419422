"""Deciding for a marked test on each target, and choosing the case that says what happens."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import pytest

from ..._control.checker import Checker
from ..._control.decide.batch_search import MAX_BATCH
from ..._control.decide.permissions import Permissions
from ..._control.launch.virtual_workers import MAX_KEPT
from ..._core.decision import SKIPS, Decision, Verdict
from ..._core.device import Device, Target
from ..._core.errors import InvalidInput
from ..._core.hardware import host
from ..._core.hardware.machine import Machine
from ..._core.protocol import Marks
from ..._core.records import DecisionRecord
from ..._core.result import DECLARED
from ..._core.user_code.encoding import functions_of
from ..._core.user_code.torch_settings import changed_settings
from ..._core.workload import Workload, open_sizes
from ..ci.fleet import BEST_FIRST
from .collected_marks import limits_on_healing
from .late_patches import changed_by_setup
from .marked_bodies import MarkedBodies
from .marker import ParsedMarks, read_marks
from .settings import Settings
from .threads import Threads

_WORST_FIRST = (
    Verdict.INVALID,
    *SKIPS,
    Verdict.FAILS,
    Verdict.HEALED,
    Verdict.UNKNOWN,
    Verdict.FITS,
)


@dataclass
class ItemDecision:
    """A marked test's decision on each target, and what follows for it. See ``decide_item``."""

    marks: ParsedMarks
    cases: list[Decision]
    deciding: Decision
    """The case that says what happens to the test."""
    changes: dict[str, object] = field(default_factory=dict)
    devices: Sequence[Device] = ()
    sizes: dict[str, int] = field(default_factory=dict)
    """The numbers that words such as ``"max"`` came to."""
    here: Decision | None = None
    """The decision for this machine, if the test is to run."""
    arrived: set[str] = field(default_factory=set)
    """Healed fields that reached the test through its arguments."""

    @property
    def effective(self) -> Workload:
        return self.marks.workload.replace(**{**self.sizes, **self.changes})


def decide_item(
    item: pytest.Item, settings: Settings, checker: Checker, bodies: MarkedBodies, threads: Threads
) -> ItemDecision | None:
    """Decide for a test on each target, and on this machine if it is to run.

    Return ``None`` for an unmarked test.
    """
    machine = checker.machine
    targets = [machine.named_target(name) for name in settings.targets]
    try:
        marks = read_marks(item)
    except InvalidInput as error:
        cases = [
            undecided_case(Verdict.INVALID, str(error), target.label)
            for target in targets or [machine.local_target()]
        ]
        return ItemDecision(ParsedMarks(Workload(), {}), cases, cases[0])
    if marks is None:
        return None
    workload = marks.workload
    permissions = permissions_of(workload, limits_on_healing(item, marks), settings.heal)
    doubt = None if workload.body else changed_by_setup(item, workload)

    def decide(asked: Workload, target: Target, max_batch: int = MAX_BATCH) -> Decision:
        recorded = recorded_need(item.nodeid, settings, machine, checker.target_for(asked, target))
        body = bodies.probe(item.nodeid, workload, target) if asked.body else None
        return checker.decide(
            asked,
            target,
            permissions,
            max_batch=max_batch,
            recorded=recorded,
            doubt=doubt,
            body=body,
        )

    calls = [functools.partial(decide, workload, target) for target in targets]
    cases = []
    # More cards than have workers at one time would end each other's.
    for some in (calls[start : start + MAX_KEPT] for start in range(0, len(calls), MAX_KEPT)):
        most = _cores_for(workload, targets, checker) if len(some) > 1 else 1
        cases += threads.run(some, most) if most > 1 else [call() for call in some]
    deciding = min(cases, key=_severity, default=None)
    if cases and settings.plan:  # a plan judges a test by its best card
        best = min(cases, key=lambda c: (BEST_FIRST.index(c.verdict), c.capacity_bytes or 0))
        return ItemDecision(marks, cases, best)
    if deciding and deciding.verdict in (Verdict.INVALID, *SKIPS):
        return ItemDecision(marks, cases, deciding)

    # The test is to run here, with the setting that the smallest target healed it to.
    local = machine.local_target(workload.device)
    changes = deciding.changes if deciding else {}
    words = open_sizes(workload)
    largest = min((case.effective.batch_size for case in cases), default=MAX_BATCH)
    here = decide(workload.replace(**changes), local, largest)
    if deciding is None or here.nonfinite or here.verdict not in (Verdict.FITS, Verdict.UNKNOWN):
        cases += [] if here.target in settings.targets else [here]
        deciding = here
    sizes = {name: getattr(here.effective, name) for name in words}
    count = workload.gpus or 1
    devices = machine.cards_like(local.device, count)[:count]
    return ItemDecision(marks, cases, deciding, {**changes, **here.changes}, devices, sizes, here)


def _cores_for(workload: Workload, targets: Sequence[Target], checker: Checker) -> int:
    """Return how many targets a workload may be decided for at once.

    The user's code may not bear a second run beside it, and another thread has other settings.
    """
    is_shared = workload.body or functions_of(workload) or any(each.local for each in targets)
    if is_shared or workload.dataset or workload.device == "cpu" or changed_settings():
        return 1
    return checker.settings.threads or host.cpu_cores() or 1


def _severity(case: Decision) -> tuple[int, int]:
    return _WORST_FIRST.index(case.verdict), case.capacity_bytes or 0


def permissions_of(workload: Workload, marks: Marks, default: str) -> Permissions:
    """Return what healing may change: what the mark allows, of what can reach the test."""
    heal, blocked = workload.heal, ""
    if default == "off":
        blocked = "healing is off"
    elif marks.expects_failure:
        blocked = "an xfail test is never healed"
    if heal is None:
        heal = True if default == "all" else "safe"
    return Permissions(heal, marks.takes_fit, frozenset(marks.reachable), blocked)


def recorded_need(nodeid: str, settings: Settings, machine: Machine, target: Target) -> int | None:
    """Return the lock file's need, except while recording: an old figure must not skip a test."""
    if settings.record and not settings.plan:
        return None
    return settings.recorded.need(nodeid, machine.kind_of(target.device), target.device)


def undecided_case(
    verdict: Verdict,
    reason: str,
    target: str,
    workload: Workload | None = None,
    capacity: int | None = None,
) -> Decision:
    """Return a case that rests on no dry run, such as that of a mistake in a mark."""
    return Decision(
        target=target,
        verdict=verdict,
        reason=reason,
        source=DECLARED,
        requested=workload or Workload(),
        effective=workload or Workload(),
        capacity_bytes=capacity,
    )


def describe_case(case: Decision, marks: ParsedMarks, device_kind: str) -> DecisionRecord:
    """Return a case as plain data, for the test's report."""
    record = cast("DecisionRecord", case.describe())
    record["device_kind"] = device_kind
    record["bindings"] = dict(marks.bindings)
    record["notes"] += [note for note in marks.notes if note not in record["notes"]]
    return record
