"""Keeping dry runs and waits out of a test's pytest-timeout."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import pytest

_TIMER: pytest.StashKey[Any] = pytest.StashKey()


class TimeoutWatcher:
    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_timeout_set_timer(self, item: pytest.Item, settings: Any) -> None:
        if not settings.func_only:
            item.stash[_TIMER] = settings


@contextlib.contextmanager
def clock_stopped(item: pytest.Item) -> Iterator[None]:
    """The timer starts afresh afterwards. Nothing of the test has run by then."""
    settings = item.stash.get(_TIMER, None)
    if settings:
        item.config.hook.pytest_timeout_cancel_timer(item=item)
    try:
        yield
    finally:
        if settings:
            item.config.hook.pytest_timeout_set_timer(item=item, settings=settings)
