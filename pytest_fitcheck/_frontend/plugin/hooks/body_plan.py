"""The hooks of ``--fitcheck-body``: children collect and record, and this decides and reports."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import pytest

from ...._core.decision import Verdict
from ...._core.hardware.machine import Machine
from ...._core.records import DecisionRecord, ReportRecord
from ...ci.fleet import BEST_FIRST
from ...report.failures import failure_text
from ..body_cases import Judged, unjudged
from ..body_planner import BodyPlanner, CardPlan
from .fit_check import junit_properties

_PLANNED = "Skipped: fitcheck: planned, not run"


class BodyPlanHooks:
    """Stands in for pytest's collection and its loop, as xdist's controller does.

    This process imports no test.
    """

    def __init__(self, planner: BodyPlanner, machine: Machine) -> None:
        self._planner, self._machine = planner, machine
        self._cards = planner.cards

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> bool:
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        try:
            self._planner.judge_all()
        except KeyboardInterrupt:
            self._report_all(session, interrupted=True)
            raise
        self._report_all(session, interrupted=False)
        return True

    def _report_all(self, session: pytest.Session, *, interrupted: bool) -> None:
        """Report the collection and each test, or after an interruption those with a verdict."""
        found = [card.collected for card in self._cards if card.collected]
        on_cards = [c.collected for c in self._cards if c.collected and c.target.label != "cpu"]
        problems = {problem.nodeid: problem for each in on_cards for problem in each.problems}
        locations = {k: v for each in found for k, v in each.locations.items()}
        session.testscollected = len(locations)
        for nodeid, problem in problems.items():
            if not problem.skipped:
                report = pytest.CollectReport(nodeid, "failed", problem.text, [])
            elif not any(test.startswith(f"{nodeid}::") for test in locations):
                report = pytest.CollectReport(nodeid, "skipped", (nodeid, 1, problem.text), [])
            else:
                continue
            session.ihook.pytest_collectreport(report=report)
        for nodeid, location in locations.items():
            if not interrupted or any(nodeid in card.judged for card in self._cards):
                self._report(session, nodeid, location)

    def _absent(self, card: CardPlan, nodeid: str) -> Judged:
        """Return the case of a test that was collected for other cards only, or not reached."""
        if card.collected is None or nodeid in card.collected.locations:
            return unjudged(self._machine, card.target, Verdict.UNKNOWN, "the plan was interrupted")
        for problem in card.collected.problems if card.target.label != "cpu" else ():
            if nodeid.startswith(f"{problem.nodeid}::"):
                if not problem.skipped:
                    return unjudged(
                        self._machine,
                        card.target,
                        Verdict.UNKNOWN,
                        "its file could not be collected",
                    )
                reason = f"the test skips itself: {problem.text.removeprefix('Skipped: ')}"
                return unjudged(self._machine, card.target, Verdict.UNSUPPORTED, reason)
        return unjudged(
            self._machine,
            card.target,
            Verdict.UNSUPPORTED,
            "the test is not collected on this card",
        )

    def _report(
        self, session: pytest.Session, nodeid: str, location: tuple[str, int | None, str]
    ) -> None:
        """Give pytest the reports of a test that was planned, with its case on each target."""
        answers = [card.judged.get(nodeid) or self._absent(card, nodeid) for card in self._cards]
        cases = [answer.record for answer in answers]
        best = _best(cases)
        record = ReportRecord(cases=cases, verdict=best["verdict"], variant=answers[0].variant)
        record["why_run"] = {a.record["target"]: a.why_run for a in answers if a.why_run}
        if leaked := max(answer.leaked_bytes for answer in answers):
            record["leaks"] = {nodeid: leaked}

        def log(
            when: Literal["setup", "call", "teardown"],
            outcome: Literal["passed", "failed", "skipped"],
            why: str | tuple[str, int, str] | None,
        ) -> None:
            report = pytest.TestReport(
                nodeid, location, {}, outcome, why, when, user_properties=junit_properties(best)
            )
            vars(report)["fitcheck"] = record if when == "setup" else {}
            session.ihook.pytest_runtest_logreport(report=report)

        session.ihook.pytest_runtest_logstart(nodeid=nodeid, location=location)
        if best["verdict"] == Verdict.INVALID:
            log("setup", "failed", f"fitcheck: {best['reason']}")
        elif best["verdict"] == Verdict.FAILS:
            record["status"] = "planned"
            log("setup", "passed", None)
            log("call", "failed", failure_text(cases))
        else:
            record["status"] = "planned"
            log("setup", "skipped", (location[0], (location[1] or 0) + 1, _PLANNED))
        log("teardown", "passed", None)
        session.ihook.pytest_runtest_logfinish(nodeid=nodeid, location=location)


def _best(cases: Sequence[DecisionRecord]) -> DecisionRecord:
    return min(
        cases, key=lambda c: (BEST_FIRST.index(Verdict(c["verdict"])), c["capacity_bytes"] or 0)
    )
