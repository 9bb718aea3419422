"""The hooks that gather test reports and write the run's own. They live on the controller."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from .._checker import Checker
from ..core.decision import Verdict
from ..core.files import write_atomically
from ..report import data, siblings, terminal
from .settings import Settings


class Reporter:
    def __init__(self, settings: Settings, checker: Checker) -> None:
        self._settings = settings
        self._checker = checker
        self._cases: dict[str, list[dict[str, Any]]] = {}
        self._variants: dict[str, str] = {}
        self._failures: list[str] = []

    def pytest_report_header(self) -> list[str]:
        settings, checker = self._settings, self._checker
        targets = [checker.named_target(name) for name in settings.targets]
        return terminal.header(
            checker.hardware, targets, settings.checker.probe, settings.checker.cap_bytes
        )

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        record = getattr(report, "fitcheck", {})
        if "cases" in record:
            where = {"nodeid": report.nodeid, "outcome": None}
            self._cases[report.nodeid] = [{**where, **c, "warnings": []} for c in record["cases"]]
            self._variants[report.nodeid] = record["variant"]
        for case in self._cases.get(report.nodeid, ()) if "warning" in record else ():
            case["warnings"] += [record["warning"]] if case["changed"] else []
        if outcome := _outcome(report, record):
            for case in self._cases.get(report.nodeid, ()):
                case["outcome"] = "failed" if case["outcome"] == "failed" else outcome

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        cases = self._all_cases()
        unknown = sum(case["verdict"] == Verdict.UNKNOWN for case in cases)
        if self._settings.plan and unknown:
            self._failures.append(f"the plan has no answer for {terminal.count(unknown, 'case')}")
        for index, original in siblings.repeats(cases, self._variants).items():
            cases[index]["warnings"].append(f"it now repeats {original.rpartition('::')[2]}")
        self._write(self._settings.json_path, lambda: data.as_json(self._checker.hardware, cases))
        self._write(self._settings.patch_path, lambda: data.as_patches(cases))
        if self._failures and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if config.option.collectonly:
            return
        width = config.get_terminal_writer().fullwidth
        terminalreporter.section("fitcheck")
        for line, colour in terminal.summary(
            self._all_cases(), width, everything=config.option.verbose > 0
        ):
            terminalreporter.line(line, **({colour: True} if colour else {}))
        for failure in self._failures:
            terminalreporter.line(f"fitcheck: {failure}", red=True, bold=True)

    def _write(self, path: Path | None, render: Callable[[], str]) -> None:
        try:
            if path:
                write_atomically(path, render())
        except OSError as error:
            self._failures.append(f"cannot write {path}: {error.strerror}")

    def _all_cases(self) -> list[dict[str, Any]]:
        return [case for cases in self._cases.values() for case in cases]


def _outcome(report: pytest.TestReport, record: dict[str, Any]) -> str | None:
    """What a phase's report makes of the test's outcome, if it decides anything."""
    if record.get("planned"):
        return "planned"
    if hasattr(report, "wasxfail"):
        return "xfailed" if report.skipped else "xpassed"
    if report.when == "call" or report.skipped:
        return report.outcome
    return "error" if report.failed else None
