"""The hooks that make an xdist worker wait until its test's memory is free."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from ...._control.scheduling.device_queue import DeviceQueue
from ...._core.decision import Verdict
from ...._core.errors import WaitExpired
from ...._core.hardware.machine import Machine
from ..lazy_meter import LazyMemoryMeter
from ..settings import Settings
from ..state import CARD, DECISION, halt
from .neighbours import clock_stopped


class SchedulingHooks:
    """Takes a test's share of a device before its setup, and releases it after its teardown."""

    def __init__(
        self, settings: Settings, machine: Machine, queue: DeviceQueue, meter: LazyMemoryMeter
    ) -> None:
        self._settings = settings
        self._machine = machine
        self._queue = queue
        self._meter = meter

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        decision = item.stash.get(DECISION, None)
        workload = decision.marks.workload if decision else None
        target = self._machine.local_target(workload.device if workload else None)
        kind = self._machine.kind_of(target.device)
        recorded = self._settings.recorded.need(item.nodeid, kind, target.device) or 0
        peak = recorded > target.device.context_bytes
        if decision is None and not peak:
            self._queue.note_activity(item.nodeid)
            return
        here = decision.here if decision else None
        need = max(recorded, target.device.context_bytes, (here and here.required_bytes) or 0)
        # A model whose need is not known may need anything.
        unknown = bool(here and here.verdict is Verdict.UNKNOWN and here.requested.model)
        count = workload.gpus if workload and workload.gpus and target.device.kind != "cpu" else 1
        exclusive = (unknown and not peak) or bool(workload and workload.exclusive)
        try:
            with clock_stopped(item):
                devices = self._queue.acquire(target, item.nodeid, need, count, exclusive=exclusive)
        except WaitExpired as error:
            halt(item, pytest.fail.Exception(f"fitcheck: {error}", pytrace=False))
        if decision:
            decision.devices = devices
        item.stash[CARD] = devices[0]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "teardown":
            self._queue.release(self._meter.resident())
        return report

    def pytest_sessionfinish(self) -> None:
        self._queue.release({})
