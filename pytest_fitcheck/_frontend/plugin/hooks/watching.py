"""The ``fit_watch`` fixture and its hooks, which work with or without ``--fitcheck``."""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

from ...report.terminal import watch_summary
from ...report.watching import stats_rows, watch_lines
from ..state import record_of

if TYPE_CHECKING:
    from ...._ml.watch.event import Event
    from ...._ml.watch.watch import Watch

_MAX_LINES = 20


def watching(request: pytest.FixtureRequest) -> Iterator[Watch]:
    """Yield the value of ``fit_watch``, and remove its hooks afterwards."""
    from ...._ml.watch.watch import Watch

    watch = Watch(lambda: request.getfixturevalue("tmp_path"), lambda e: _debug(request.config, e))
    hooks = WatchResultHooks(watch)
    request.config.pluginmanager.register(hooks)
    try:
        yield watch
        hooks.fail_on_problems()  # any that other fixtures' teardown brought
    finally:
        request.config.pluginmanager.unregister(hooks)
        watch._close()


def write_summary(reporter: pytest.TerminalReporter, reports: list[pytest.TestReport]) -> None:
    """Print what the layer hooks of these tests found."""
    watched = {report.nodeid: record_of(report)["watch"] for report in reports}
    width = reporter.config.get_terminal_writer().fullwidth
    reporter.section("fitcheck: layer hooks")
    for line, colour in watch_summary(
        watched, width, everything=reporter.config.option.verbose > 0
    ):
        reporter.line(line, **({colour: True} if colour else {}))


class WatchResultHooks:
    """Fails one test on a critical alert, and puts its layer hooks' findings on its report."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._has_failed = False

    def fail_on_problems(self) -> None:
        from ...._ml.watch.summary import problems

        if not self._has_failed and (found := problems(self._watch)):
            self._has_failed = True
            pytest.fail("\n".join(f"fit_watch: {problem}" for problem in found), pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Generator[None, None, None]:
        try:
            yield
        except BaseException:
            self._has_failed = (
                True  # the test has its own failure, and the findings stand beside it
            )
            raise
        self.fail_on_problems()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        from ...._ml.watch.summary import summarise

        report = yield
        if report.when == "call" and self._watch.hooks:
            watched = record_of(report)["watch"] = summarise(self._watch)
            head, *rows = stats_rows(watched)
            lines = [*watch_lines(watched, _MAX_LINES)]
            lines += [" ".join(map("{}={}".format, head, row)) for row in rows[:_MAX_LINES]]
            lines += [text for hook in self._watch.hooks for text in hook.tracebacks[:1]]
            if report.failed:
                report.sections.append(("fit_watch", "\n".join(lines)))
        return report


def _debug(config: pytest.Config, event: Event) -> bool:
    """Enter the debugger if a person is at the terminal, and return whether one is."""
    capture = config.pluginmanager.get_plugin("capturemanager")
    if capture:
        capture.suspend_global_capture(in_=True)
    interactive = os.isatty(0) and os.isatty(1) and not hasattr(config, "workerinput")
    if capture:
        capture.resume_global_capture()
    if interactive:
        import pdb

        pdb.set_trace()  # pytest has put its own debugger here
    return interactive
