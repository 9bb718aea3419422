"""The hooks that keep pytest-timeout, hypothesis and ``--last-failed`` working under fitcheck."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Protocol

import pytest

_TIMER: pytest.StashKey[_TimeoutSettings] = pytest.StashKey()
_LAST_FAILED = "cache/lastfailed"


class _TimeoutSettings(Protocol):
    func_only: bool


class TimeoutHooks:
    """Notes each test's timer, so that dry runs and waits can be kept out of it."""

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: _TimeoutSettings) -> None:
        if not settings.func_only:
            item.stash[_TIMER] = settings


@contextlib.contextmanager
def clock_stopped(item: pytest.Item) -> Iterator[None]:
    """Stop pytest-timeout's timer, and start it afresh afterwards, before the test has run."""
    settings = item.stash.get(_TIMER, None)
    if settings:
        item.config.hook.pytest_timeout_cancel_timer(item=item)
    try:
        yield
    finally:
        if settings:
            item.config.hook.pytest_timeout_set_timer(item=item, settings=settings)


def excuse_from_health_check(item: pytest.Item) -> None:
    """Let a hypothesis test take ``fit``, which needs no reset between examples.

    hypothesis refuses function-scoped fixtures. Any other such fixture keeps its check in force.
    """
    function = getattr(item, "function", None)
    settings = getattr(function, "_hypothesis_internal_use_settings", None)
    if settings is None:
        return
    used = item.session._fixturemanager.getfixtureinfo(node=item, func=function, cls=None)
    others = (defs[-1] for name, defs in used.name2fixturedefs.items() if name != "fit")
    if not any(other.scope == "function" and other.argname in used.argnames for other in others):
        hypothesis = sys.modules["hypothesis"]
        checks = {*settings.suppress_health_check, hypothesis.HealthCheck.function_scoped_fixture}
        vars(function)["_hypothesis_internal_use_settings"] = hypothesis.settings(
            settings, suppress_health_check=checks
        )


class LastFailedHooks:
    """Keeps planned tests in the ``--last-failed`` list. pytest would take them for mended."""

    def __init__(self, cache: pytest.Cache) -> None:
        self._cache = cache
        self._before = cache.get(_LAST_FAILED, {})
        self._kept: dict[str, bool] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if "status" in getattr(report, "fitcheck", ()) and report.nodeid in self._before:
            self._kept[report.nodeid] = True

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self) -> None:
        if self._kept:
            self._cache.set(_LAST_FAILED, self._cache.get(_LAST_FAILED, {}) | self._kept)
