"""Stopping a run whose lane has lost its device."""

from __future__ import annotations

import functools

import pytest

from ..._checker import Checker
from ..._hardware.catalogue import catalogue
from ..._hardware.requirement import shortfall
from ..state import halt


class RequirementHooks:
    def __init__(self, wanted: str, checker: Checker) -> None:
        self._wanted = wanted
        self._checker = checker

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """A controller whose workers are all elsewhere needs no device of its own."""
        config = session.config
        workers = getattr(config.option, "tx", None) or ["popen"]
        here = any("popen" in spec for spec in workers) and not hasattr(config, "workerinput")
        if here and (line := self._shortfall):
            pytest.exit(line, returncode=pytest.ExitCode.TESTS_FAILED)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if line := self._shortfall:
            item.session.shouldfail = line
            halt(item, pytest.fail.Exception(line, pytrace=False))

    @functools.cached_property
    def _shortfall(self) -> str | None:
        cards = catalogue(self._checker.settings.cards)
        line = shortfall(self._wanted, self._checker.hardware, cards)
        return line and f"fitcheck: {line}"
