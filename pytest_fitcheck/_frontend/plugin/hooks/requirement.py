"""Stopping a run whose lane has lost its device."""

from __future__ import annotations

import functools

import pytest

from ...._core.hardware.machine import Machine
from ...._core.hardware.requirement import shortfall
from ..state import halt


class RequirementHooks:
    """Fails the run if the device that ``--fitcheck-require`` names is absent or unusable."""

    def __init__(self, wanted: str, machine: Machine) -> None:
        self._wanted = wanted
        self._machine = machine

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """Stop at once, unless all xdist workers are on other hosts: those check their own."""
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
        line = shortfall(self._wanted, self._machine.hardware, self._machine.cards)
        return line and f"fitcheck: {line}"
