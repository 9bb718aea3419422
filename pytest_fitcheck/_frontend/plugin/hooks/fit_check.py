"""The hooks that check each marked test, in whichever process runs it."""

from __future__ import annotations

import contextlib
import unittest
from collections.abc import Generator

import pytest

from ...._control.checker import Checker
from ...._core.decision import SKIPS, Decision, Verdict
from ...._core.errors import InvalidInput, WaitExpired
from ...._core.records import DecisionRecord
from ...._core.workload import format_fields, training
from ...fit import ASSIGNED, fields_read
from ...report.failures import failure_text
from ..item_decision import ItemDecision, decide_item, describe_case
from ..marked_bodies import MarkedBodies
from ..marker import pass_to_arguments, read_marks, variant, wide_fields
from ..settings import Settings
from ..state import DECISION, FIT, HALT, halt, record_in, record_of
from ..threads import Threads
from .neighbours import clock_stopped


class FitCheckHooks:
    """Decides for each marked test before its setup, and then skips, fails, heals or runs it."""

    def __init__(
        self, settings: Settings, checker: Checker, bodies: MarkedBodies, threads: Threads
    ) -> None:
        self._bodies, self._threads = bodies, threads
        self._settings = settings
        self._checker = checker
        self._decision: ItemDecision | None = None

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Decide for the test. pytest calls this after its skip marks and before any fixture."""
        marked = item.get_closest_marker("fits") is not None
        if (marked or self._settings.plan) and (why := _unittest_skip(item)) is not None:
            halt(item, pytest.skip.Exception(why))  # or setUpClass would run unchecked
        self.check(item)

    def check(self, item: pytest.Item) -> None:
        """Decide for a test, and end its setup unless it is to run."""
        marked = item.get_closest_marker("fits") is not None
        if DECISION not in item.stash:  # a rerun keeps its ruling, and its healed arguments
            item.stash[DECISION] = self._decide(item) if marked else None
        decision = self._decision = item.stash[DECISION]
        reason = f"fitcheck: {decision.deciding.reason}" if decision else ""
        if decision and decision.deciding.verdict is Verdict.INVALID:
            halt(item, pytest.fail.Exception(reason, pytrace=False))
        if self._settings.plan:
            halt(item, pytest.skip.Exception("fitcheck: planned, not run"), "planned")
        if decision and decision.deciding.verdict in SKIPS:
            halt(item, pytest.skip.Exception(reason))

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self) -> Generator[None, object, object]:
        """Make ``load()`` in a wide fixture use the devices of the test that first needs it."""
        token = ASSIGNED.set(self._decision.devices if self._decision else ())
        try:
            return (yield)
        finally:
            ASSIGNED.reset(token)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if HALT in item.stash:
            _restate(item, report, *item.stash[HALT])
            del item.stash[HALT]
        decision = item.stash.get(DECISION, None)
        if decision and call.when == "setup":
            record = record_of(report)
            record["cases"] = [self._describe(case, decision) for case in decision.cases]
            deciding = record["cases"][[*map(id, decision.cases)].index(id(decision.deciding))]
            if not any(name == "fitcheck_verdict" for name, _ in item.user_properties):
                item.user_properties += junit_properties({**deciding, "changes": decision.changes})
                report.user_properties = list(item.user_properties)
            record["verdict"] = str(decision.deciding.verdict)
            record["variant"] = variant(item, decision.marks)
            if self._settings.plan and decision.deciding.verdict is Verdict.FAILS:
                report.when, report.outcome = "call", "failed"
                report.longrepr = failure_text(record["cases"])
        if decision and call.when == "call":
            record_of(report)["healed"] = bool(decision.changes)
            if report.passed and (missed := _unread(item, decision)):
                warning = f"the fallback did not reach the test: it never read {missed}"
                record_of(report)["warning"] = warning
            case = decision.deciding
            if report.failed and (case.verdict is not Verdict.FITS or case.nonfinite):
                report.sections.append(("fitcheck", f"{case.verdict}: {case.reason}"))
        return report

    def pytest_report_teststatus(
        self, report: pytest.TestReport
    ) -> tuple[str, str, tuple[str, dict[str, bool]]] | None:
        record = record_in(report)
        if (status := record.get("status")) and report.skipped:
            return status, "." if status == "planned" else "n", (status.upper(), {"cyan": True})
        if record.get("healed") and report.passed and not hasattr(report, "wasxfail"):
            return "passed", "H", ("HEALED", {"cyan": True})
        return None

    def _decide(self, item: pytest.Item) -> ItemDecision:
        try:
            with clock_stopped(item):
                decision = decide_item(
                    item, self._settings, self._checker, self._bodies, self._threads
                )
        except WaitExpired as error:
            halt(item, pytest.fail.Exception(f"fitcheck: {error}", pytrace=False))
        assert decision is not None
        if fields := {*decision.changes, *decision.sizes}:
            fields -= wide_fields(item, decision.marks)
            decision.arrived = pass_to_arguments(item, decision.marks, decision.effective, fields)
        return decision

    def _describe(self, case: Decision, decision: ItemDecision) -> DecisionRecord:
        machine, marks = self._checker.machine, decision.marks
        if case.target in self._settings.targets:
            target = machine.named_target(case.target)
        else:
            target = machine.local_target(marks.workload.device)
        return describe_case(case, marks, machine.kind_of(target.device))


class BeforeSkipMarksHooks:
    """Plans a test marked ``body=True`` before its skip marks, which must see the virtual card."""

    def __init__(self, fit_check: FitCheckHooks) -> None:
        self._fit_check = fit_check

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        with contextlib.suppress(InvalidInput):  # it is reported in its turn
            marks = read_marks(item) if item.get_closest_marker("fits") else None
            if marks and marks.workload.body:
                self._fit_check.check(item)


def _restate(
    item: pytest.Item, report: pytest.TestReport, raised: BaseException, status: str | None
) -> None:
    """Point a skip at the test's own line, and keep xfail from excusing an error."""
    if isinstance(raised, pytest.skip.Exception):
        path, line, _ = item.reportinfo()
        report.longrepr = (str(path), (line or 0) + 1, f"Skipped: {raised}")
        if status:
            record_of(report)["status"] = status
    else:
        report.outcome = "failed"
        vars(report).pop("wasxfail", None)


def junit_properties(case: DecisionRecord) -> list[tuple[str, object]]:
    """Return the case that decided for a test, as JUnit properties."""
    values = {
        "verdict": case["verdict"],
        "target": case["target"],
        "reason": case["reason"],
        "source": case["source"],
        "engine": case["engine"],
        "model": case["requested"]["model"],
        "required_bytes": case["required_bytes"],
        "capacity_bytes": case["capacity_bytes"],
        "healed": format_fields(case["changes"]) or None,
    }
    return [(f"fitcheck_{name}", value) for name, value in values.items() if value is not None]


def _unread(item: pytest.Item, decision: ItemDecision) -> str:
    """Return the names of the healed fields that the test never read."""
    read = decision.arrived | (fields_read(item.stash[FIT]) if FIT in item.stash else set())
    if not training(decision.marks.workload):
        read.add("grad_accum")
    return ", ".join(name for name in decision.changes if name not in read)


def _unittest_skip(item: pytest.Item) -> str | None:
    """Return the reason of a unittest skip decorator. On a plain class, one has no effect."""
    cls = getattr(item, "cls", None)
    case = cls if cls and issubclass(cls, unittest.TestCase) else None
    for owner in (case, getattr(item, "obj", None)):
        if getattr(owner, "__unittest_skip__", False):
            return str(getattr(owner, "__unittest_skip_why__", ""))
    return None
