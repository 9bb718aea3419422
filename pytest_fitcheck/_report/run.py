"""The record of one run, from which every report is rendered."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._ci.fleet import Lanes
from .._ci.lockfile import Peaks
from .._core.decision import Verdict
from .._core.result import MEASURED, SIMULATED, metered_source
from .._core.units import format_size

Case = Mapping[str, Any]
_MANY_WORKERS = 64


@dataclass(kw_only=True)
class Run:
    hardware: Mapping[str, Any]
    workers: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The hardware of each xdist worker."""
    capacity_bytes: int | None = None
    context_bytes: int = 0
    """What each process holds on the device besides its tensors."""
    cases: list[dict[str, Any]] = field(default_factory=list)
    cards: list[str] = field(default_factory=list)
    """A plan's targets, smallest first."""
    lanes: Lanes | None = None
    peaks: Peaks = field(default_factory=lambda: {MEASURED: {}, SIMULATED: {}})
    recorded_to: str | None = None
    drift: dict[str, list[str]] = field(default_factory=dict)
    leaks: dict[str, int] = field(default_factory=dict)
    watch: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    """What each test's layer hooks found."""
    remarks: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """Why the run fails, apart from its tests."""

    def by_test(self) -> dict[str, dict[str, Case]]:
        """Each test's case on each target."""
        tests: dict[str, dict[str, Case]] = {}
        for case in sorted(self.cases, key=lambda case: case["nodeid"].partition("::")[0]):
            tests.setdefault(case["nodeid"], {})[case["target"]] = case
        return tests

    def targets(self) -> list[str]:
        return list(dict.fromkeys([*self.cards, *(case["target"] for case in self.cases)]))

    def totals(self) -> str:
        tally = Counter(case["verdict"] for case in self.cases)
        parts = ", ".join(f"{tally[verdict]} {verdict}" for verdict in Verdict if tally[verdict])
        return (
            f"{count(len(self.cases), 'case')}: {parts}"
            if parts
            else "no test that ran is marked fits"
        )

    def findings(self) -> Iterator[str]:
        """Sentences on whatever is not a case."""
        for test in self.lanes.unplaced if self.lanes else ():
            yield f"no card can run {test}"
        for test, changes in self.drift.items():
            yield from (f"drift: {test}: {change}" for change in changes)
        for owner, size in self.leaks.items():
            yield f"left behind: {owner} keeps {format_size(size)} ({metered_source()})"

    def background(self) -> Iterator[str]:
        """Sentences on lanes, workers and what was recorded."""
        yield from self.remarks
        if self.lanes and len(self.cards) > 1:
            shares = (f"{card} {len(tests)}" for card, tests in self.lanes.tests.items())
            yield f"tests in each lane: {', '.join(shares) or 'none'}"
        machines: dict[str, list[str]] = {}
        for name, hardware in self.workers.items():
            machines.setdefault(machine(hardware), []).append(name)
        yield from (f"{', '.join(names)}: {text}" for text, names in machines.items())
        if self.recorded_to:
            number = sum(
                len(tests) for devices in self.peaks.values() for tests in devices.values()
            )
            yield f"recorded {count(number, 'peak')} in {self.recorded_to}"
            sizes = [size for tests in self.peaks[MEASURED].values() for size in tests.values()]
            if any(sizes) and self.capacity_bytes:
                workers = self.capacity_bytes // (max(sizes) + self.context_bytes)
                room = count(min(workers, _MANY_WORKERS), "xdist worker")
                room += " or more" if workers > _MANY_WORKERS else ""
                yield f"the largest is {format_size(max(sizes))}; a device has room for {room}"


def machine(hardware: Mapping[str, Any]) -> str:
    cards = [f"{c['name']} ({format_size(c['total_bytes'])})" for c in hardware["accelerators"]]
    parts = [f"{number} x {card}" for card, number in Counter(cards).items()] or ["CPU only"]
    return ", ".join([*parts, f"RAM {format_size(hardware['ram_bytes'])}"])


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
