"""The hooks that keep one test's failure from becoming the next one's."""

from __future__ import annotations

import contextlib
import gc
import inspect
import sys
import traceback
from collections.abc import Callable, Generator
from types import FrameType

import pytest

from ...._core.backends import started_modules
from ...._core.error_kinds import ErrorKind, causes, classify_error
from ...._core.errors import one_line
from ...._core.hardware import nvml
from ...._core.result import metered_source, origin
from ...._core.units import format_size
from ..state import DECISION, PEAK, halt, record_of

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class FailureCleanupHooks:
    """Frees a failed test's tensors, explains running out of memory, and finds a broken device.

    It touches torch only if a test has imported it.
    """

    def __init__(self, holders: Callable[[], list[str]]) -> None:
        self._holders = holders
        self._poisoned_by: str | None = None

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._poisoned_by:
            message = f"fitcheck: not run, because {self._poisoned_by} left the device unusable"
            halt(item, pytest.skip.Exception(message), "not run")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        error = call.excinfo.value if call.excinfo else None
        if not self._poisoned_by and (sticky := _sticky_error()):
            self._poisoned_by = item.nodeid
            record_of(report)["poisoned"] = sticky
            if not report.failed:
                report.outcome = "failed"
                report.longrepr = f"fitcheck: this test left the device unusable: {sticky}"
                vars(report).pop("wasxfail", None)
        elif (
            error and report.failed and classify_error(error) in (ErrorKind.OOM, ErrorKind.HOST_OOM)
        ):
            report.sections.append(("fitcheck: out of memory", self._explain(item)))
        if error and "torch" in sys.modules and not item.config.getoption("usepdb", False):
            drop_locals(error)
        return report

    def _explain(self, item: pytest.Item) -> str:
        """Return what was predicted, what was used, and who else held memory."""
        decision = item.stash.get(DECISION, None)
        case, predicted = decision and decision.here, "nothing"
        if case and case.required_bytes is not None:
            source = origin(case.required_source or case.source, case.engine)
            predicted = f"{format_size(case.required_bytes)} ({source})"
        peak = item.stash.get(PEAK, None)
        actual = "not measured"
        if peak is not None:
            actual = f"{format_size(peak)} ({metered_source()}) before it failed"
        others = [*self._holders(), *nvml.other_processes()]
        return (
            f"predicted: {predicted}\nactual: {actual}\n"
            f"others holding memory: {'; '.join(others) or 'none known'}"
        )


def _sticky_error() -> str | None:
    """Return the error that has broken a card's context, if any.

    Kernels run asynchronously, so even a test that passed may have caused one.
    """
    try:
        for backend in started_modules():
            backend.synchronize()
    except Exception as error:
        if classify_error(error) is ErrorKind.DEVICE_ASSERT:
            return one_line(error, 120)
    return None


def _may_resume(frame: FrameType) -> bool:
    """Return whether this may be a suspended generator or task, which clearing would end."""
    if not frame.f_code.co_flags & _RESUMABLE:
        return False
    # From Python 3.11, a frame refers to its code only once its generator has finished with it.
    return sys.version_info < (3, 11) or not any(r is frame.f_code for r in gc.get_referents(frame))


def drop_locals(error: BaseException) -> None:
    """Clear a traceback's finished frames, whose tensors pytest would keep into the next test."""
    for link in causes(error):
        for frame, _ in traceback.walk_tb(link.__traceback__):
            if _may_resume(frame):
                continue
            with contextlib.suppress(RuntimeError):  # it is still running
                frame.clear()
                frame.f_locals  # noqa: B018 (reading it refreshes the copy that pytest made)
