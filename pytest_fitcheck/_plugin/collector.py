"""Gathering what test reports carry into one record of the run."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import pytest

from .._checker import Checker
from .._ci import fleet
from .._ci.gates import growth
from .._core.decision import SKIPS
from .._core.device import on_virtual_cards
from .._core.result import SIMULATED, metered_source
from .._report import siblings
from .._report.run import Run, count
from .settings import Settings


class Collector:
    def __init__(self, settings: Settings, checker: Checker) -> None:
        self.workers: dict[str, dict[str, Any]] = {}
        self._settings = settings
        self._checker = checker
        self._tests: dict[str, dict[str, Any]] = {}

    def add(self, report: pytest.TestReport) -> None:
        record = getattr(report, "fitcheck", {})
        if report.when == "setup":  # a rerun starts afresh
            self._tests[report.nodeid] = {"worker": getattr(report, "worker_id", None)}
        test = self._tests.setdefault(report.nodeid, {})
        test.update(record)
        if (outcome := _outcome(report, record)) and test.get("outcome") != "failed":
            test["outcome"] = outcome

    def finish(self) -> Run:
        settings, tests = self._settings, self._tests
        run = Run(
            hardware=self._checker.hardware.describe(), workers=dict(sorted(self.workers.items()))
        )
        found: dict[str, list[str]] = defaultdict(list)
        for nodeid, test in tests.items():
            cases = [_case(nodeid, test, case) for case in test.get("cases", ())]
            run.cases += cases
            if cases:
                found[fleet.best_verdict(cases) if settings.plan else test["verdict"]].append(
                    nodeid
                )
            if drift := self._note_peaks(run, nodeid, test):
                run.drift[nodeid] = drift
                if "drift" in settings.gates.fail_on:  # or a retry would pass
                    for peaks in (
                        table for devices in run.peaks.values() for table in devices.values()
                    ):
                        peaks.pop(nodeid, None)
            if any(case["nonfinite"] for case in cases):
                found["nonfinite"].append(nodeid)
            if "watch" in test:
                run.watch[nodeid] = test["watch"]
            run.leaks |= test.get("leaks", {})
            if "poisoned" in test:
                run.failures.append(f"{nodeid} left the device unusable ({test['poisoned']})")
        variants = {nodeid: test.get("variant", "") for nodeid, test in tests.items()}
        for index, original in siblings.repeats(run.cases, variants).items():
            run.cases[index]["warnings"].append(f"it now repeats {original.rpartition('::')[2]}")
        if settings.plan and settings.targets:
            run.cards = self._cards()
            judged = {
                nodeid: self._placement(nodeid, test, run.cards) for nodeid, test in tests.items()
            }
            run.lanes = fleet.assign(judged, run.cards)
        stopped = sum(test.get("outcome") == "skipped" for test in tests.values())
        if settings.plan and stopped:
            run.remarks.append(f"not judged: {count(stopped, 'test')} skipped by other marks here")
        if "drift" in settings.gates.fail_on and not (
            settings.record or any(settings.recorded.peaks.values())
        ):
            run.remarks.append(f"{settings.lock_path.name} has no peaks to check for drift")
        faults = dict.fromkeys(
            test["unmeasured"] for test in tests.values() if "unmeasured" in test
        )
        unmeasured = [f"no peak was measured: {fault}" for fault in faults]
        (
            run.failures if settings.record or "drift" in settings.gates.fail_on else run.remarks
        ).extend(unmeasured)
        if on_virtual_cards() and not settings.plan:
            run.remarks.append("these tests ran on a virtual GPU, so none has passed on a card")
        local = self._checker.local_target()
        run.capacity_bytes, run.context_bytes = local.capacity_bytes, local.device.context_bytes
        run.failures += settings.gates.tripped({**found, "drift": list(run.drift)})
        return run

    def _placement(self, nodeid: str, test: dict[str, Any], cards: list[str]) -> Any:
        """Return the cases for ``fleet.assign``, less those that a recorded peak rules out."""
        if "cases" not in test and not test.get("status"):
            return None
        roomy, steered = [], False
        for target in map(self._checker.named_target, cards):
            kind = self._checker.kind_of(target.device)
            need = self._settings.recorded.likely_need(nodeid, kind, target.device)
            steered |= need is not None
            roomy += [target.label] if (need or 0) <= (target.capacity_bytes or 0) else []
        if not steered:
            return test.get("cases", [])
        cases = test.get("cases") or [{"target": card, "verdict": "fits"} for card in cards]
        able = [case for case in cases if case["verdict"] not in SKIPS]
        # A test that no card is likely to hold still gets its chance on the largest that may.
        largest = sorted(able, key=lambda case: cards.index(case["target"]))[-1:]
        return [case for case in able if case["target"] in roomy] or largest or cases

    def _cards(self) -> list[str]:
        """The plan's targets, smallest first."""
        targets = map(self._checker.named_target, self._settings.targets)
        ordered = sorted(
            targets, key=lambda t: (t.device.kind != "cpu", t.count, t.device.total_bytes)
        )
        return [target.label for target in ordered]

    def _note_peaks(self, run: Run, nodeid: str, test: dict[str, Any]) -> list[str]:
        """Put a test's peaks in the run's record, and say how they have drifted."""
        if peak := test.get("peak"):
            if test.get("outcome") not in ("passed", "xpassed"):  # a subtest or a teardown failed
                return []
            run.peaks[metered_source()].setdefault(peak["device"], {})[nodeid] = peak["bytes"]
            return list(peak["drift"])
        drift = []
        for case in test.get("cases", ()) if self._settings.plan else ():
            # The request's own peak, since healing would hide its growth.
            first = next((a for a in case["attempts"] if a["strategy"] == "requested"), None)
            if first and first["source"] == SIMULATED and first["peak_allocated_bytes"]:
                card, size = case["device_kind"], first["peak_allocated_bytes"]
                run.peaks[SIMULATED].setdefault(card, {})[nodeid] = size
                before = self._settings.recorded.peak(nodeid, card, SIMULATED)
                drift.append(
                    growth(size, before, self._settings.drift_tolerance, f"simulated {card}")
                )
        return list(filter(None, drift))


def _case(nodeid: str, test: dict[str, Any], case: dict[str, Any]) -> dict[str, Any]:
    warnings = [test["warning"]] if "warning" in test and case["changes"] else []
    where = {"nodeid": nodeid, "outcome": test.get("outcome"), "worker": test.get("worker")}
    return {**where, **case, "warnings": warnings}


def _outcome(report: pytest.TestReport, record: dict[str, Any]) -> str | None:
    """What a phase's report makes of the test's outcome, if it decides anything."""
    if status := record.get("status"):
        return str(status)
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "xpassed"
    if report.when == "call" or report.skipped:
        return report.outcome
    return "error" if report.failed else None
