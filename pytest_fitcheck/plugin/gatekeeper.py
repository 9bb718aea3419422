"""The hooks that act on each test, in whichever process runs it."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from .._checker import Checker
from .._fit import fields_read
from ..core.decision import SKIPS, Verdict
from ..core.workload import training
from .marker import pass_to_arguments, variant, wide_fields
from .ruling import Ruling, rule_on
from .settings import Settings
from .state import FIT, RULING

_PLANNED = "fitcheck: planned, not run"


class Gatekeeper:
    def __init__(self, settings: Settings, checker: Checker) -> None:
        self._settings = settings
        self._checker = checker
        self._raised: BaseException | None = None

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """This runs after skip marks and before any fixture."""
        if RULING not in item.stash:  # a rerun keeps its ruling, and its healed arguments
            ruling = (
                None if _skipped_by_unittest(item) else rule_on(item, self._settings, self._checker)
            )
            if ruling and (fields := {*ruling.changes, *ruling.sizes}):
                fields -= wide_fields(item, ruling.marking)
                ruling.arrived = pass_to_arguments(item, ruling.marking, ruling.effective, fields)
            item.stash[RULING] = ruling
        ruling = item.stash[RULING]
        verdict = ruling.deciding.verdict if ruling else None
        if ruling and verdict is Verdict.INVALID:
            self._raised = pytest.fail.Exception(
                f"fitcheck: {ruling.deciding.reason}", pytrace=False
            )
        elif self._settings.plan:
            self._raised = pytest.skip.Exception(_PLANNED)
        elif ruling and verdict in SKIPS:
            self._raised = pytest.skip.Exception(f"fitcheck: {ruling.deciding.reason}")
        else:
            return
        raise self._raised

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        ruling = item.stash.get(RULING, None)
        record: dict[str, Any] = {}
        if call.excinfo and call.excinfo.value is self._raised:
            self._restate(item, report, str(self._raised))
            record["planned"] = report.skipped and self._settings.plan
        if ruling and call.when == "setup":
            record |= {"cases": _cases(ruling), "variant": variant(item, ruling.marking)}
        if ruling and call.when == "call":
            record["healed"] = bool(ruling.changes)
            if report.passed and (missed := _unread(item, ruling)):
                record["warning"] = f"the fallback did not reach the test: it never read {missed}"
            if report.failed and ruling.deciding.verdict is not Verdict.FITS:
                report.sections.append(
                    ("fitcheck", f"{ruling.deciding.verdict}: {ruling.deciding.reason}")
                )
        if record:
            vars(report)["fitcheck"] = record  # plain data, which xdist carries along
        return report

    def pytest_report_teststatus(self, report: pytest.TestReport) -> Any:
        record = getattr(report, "fitcheck", {})
        if record.get("planned"):
            return "planned", ".", ("PLANNED", {"cyan": True})
        if record.get("healed") and report.passed and not hasattr(report, "wasxfail"):
            return "passed", "H", ("HEALED", {"cyan": True})
        return None

    def _restate(self, item: pytest.Item, report: pytest.TestReport, message: str) -> None:
        """Point a skip at the test's own line, and keep xfail from excusing a mistake."""
        if isinstance(self._raised, pytest.skip.Exception):
            path, line, _ = item.reportinfo()
            report.longrepr = (str(path), (line or 0) + 1, f"Skipped: {message}")
        else:
            report.outcome = "failed"
            vars(report).pop("wasxfail", None)


def _cases(ruling: Ruling) -> list[dict[str, Any]]:
    marking = ruling.marking
    return [
        {
            **case.describe(),
            "bindings": dict(marking.bindings),
            "notes": [*case.notes, *marking.notes],
        }
        for case in ruling.cases
    ]


def _unread(item: pytest.Item, ruling: Ruling) -> str:
    read = ruling.arrived | (fields_read(item.stash[FIT]) if FIT in item.stash else set())
    if not training(ruling.marking.workload):
        read.add("grad_accum")
    return ", ".join(name for name in ruling.changes if name not in read)


def _skipped_by_unittest(item: pytest.Item) -> bool:
    owners = (getattr(item, "cls", None), getattr(item, "obj", None))
    return any(getattr(owner, "__unittest_skip__", False) for owner in owners)
