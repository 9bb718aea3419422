"""Waiting for a machine whose cards are all busy, since its tests must not move to the CPU."""

from __future__ import annotations

import time

import pytest

from ...._control.prober import Progress
from ...._core.hardware.machine import Machine

_MAX_SECONDS = 60.0


class BusyCardHooks:
    """Holds the start of a run until a card is free, and stops the run if none comes free."""

    def __init__(self, machine: Machine, wait: float, progress: Progress) -> None:
        self._machine = machine
        self._wait = min(wait, _MAX_SECONDS)
        self._progress = progress

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        start = time.monotonic()
        while 0 < len((hardware := self._machine.hardware).busy) == hardware.count:
            if (waited := time.monotonic() - start) > self._wait:
                pytest.exit(
                    f"fitcheck: {hardware.name} is still busy after {self._wait:g} s: it is full, "
                    "or another process has it to itself; free it, or hide it with "
                    "CUDA_VISIBLE_DEVICES",
                    returncode=pytest.ExitCode.TESTS_FAILED,
                )
            self._progress(f"waiting for {hardware.name}, which is busy", waited)
            time.sleep(1)
            self._machine.forget_hardware()
        self._progress(None, 0)
