"""The hooks that measure what each test uses, and what it leaves behind."""

from __future__ import annotations

import gc
from collections.abc import Generator

import pytest

from ...._control.decide.batch_search import release_cached_memory
from ...._core.allocator.runtime import runtime_for
from ...._core.backends import BACKENDS
from ...._core.hardware.machine import Machine
from ...._core.records import PeakRecord
from ...._core.result import metered_source
from ...._core.units import MIB
from ...ci.gates import describe_growth, misdeclared
from ..lazy_meter import LazyMemoryMeter
from ..settings import Settings
from ..state import DECISION, PEAK, record_of

_LEAK = 8 * MIB


class MeteringHooks:
    """Measures each test's peak, over its body and its function-scoped fixtures.

    Wider fixtures are left out, so that the figure does not depend on which test comes first.
    """

    def __init__(self, settings: Settings, machine: Machine, meter: LazyMemoryMeter) -> None:
        self._settings = settings
        self._machine = machine
        self._meter = meter
        self._metered = False
        self._explained = 0
        """Live bytes that belong to a wide fixture, or have been reported already."""
        self._fixtures: dict[pytest.FixtureDef[object], tuple[str, int]] = {}
        self._ended: list[tuple[str, int]] = []

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """Start the meter. On a CPU that takes compiled code, so it is done only with a reason."""
        decision = item.stash.get(DECISION, None)
        counted = self._machine.hardware.kind in BACKENDS
        self._metered = counted or (
            self._settings.cpu_metering and bool(decision or self._wants_peak(item))
        )
        if self._metered:
            self._meter.start()
            self._explained = self._meter.live()

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[object], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if not self._metered or request.scope == "function":
            return (yield)
        before = self._meter.live()
        try:
            return (yield)
        finally:
            held = self._meter.live() - before
            self._fixtures[fixturedef] = request.node.nodeid or fixturedef.argname, held
            self._explained += held
            self._meter.restart()

    def pytest_fixture_post_finalizer(self, fixturedef: pytest.FixtureDef[object]) -> None:
        if fixturedef in self._fixtures:
            self._ended.append(self._fixtures.pop(fixturedef))
            self._explained -= self._ended[-1][1]

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        try:
            return (yield)
        finally:
            self._meter.stop()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        if call.when == "call" and self._metered and not self._meter.fault:
            item.stash[PEAK] = self._meter.peak()
        report = yield
        if call.when == "call" and report.passed and self._metered and self._wants_peak(item):
            if self._meter.fault:
                record_of(report)["unmeasured"] = self._meter.fault
            else:
                record_of(report)["peak"] = self._peak_record(item)
        if call.when == "teardown" and (self._metered or self._ended):
            if leaks := self._leaks(item):
                record_of(report)["leaks"] = leaks
            if item.stash.get(DECISION, None) and self._machine.hardware.kind != "cpu":
                release_cached_memory()
            self._metered = False
        return report

    def _wants_peak(self, item: pytest.Item) -> bool:
        decision = item.stash.get(DECISION, None)
        devices = decision.devices if decision else ()
        if devices and devices[0].kind != self._machine.hardware.kind:
            return False  # it runs on the CPU, and the meter reads the card
        if decision and decision.marks.workload.memory and "drift" in self._settings.gates.fail_on:
            return True
        return self._settings.record or self._recorded(item) is not None

    def _recorded(self, item: pytest.Item) -> int | None:
        kind = self._machine.device_kind
        return self._settings.recorded.peak(item.nodeid, kind, metered_source())

    def _peak_record(self, item: pytest.Item) -> PeakRecord:
        peak, tolerance = item.stash[PEAK], self._settings.drift_tolerance
        decision = item.stash.get(DECISION, None)
        need = peak + sum(held for _, held in self._fixtures.values())
        # A test with no tensor of its own may have its memory in a child process.
        declared = decision.marks.workload.memory if decision and need else None
        need += self._machine.hardware.device.context_bytes
        drift = [
            describe_growth(peak, self._recorded(item), tolerance, metered_source()),
            misdeclared(need, declared, tolerance),
        ]
        return {
            "device": self._machine.device_kind,
            "bytes": peak,
            "drift": list(filter(None, drift)),
        }

    def _leaks(self, item: pytest.Item) -> dict[str, int]:
        """Return the bytes that outlive their owner, by the test or the class that left them."""
        ended, self._ended = self._ended, []
        # The workspaces of the first matrix products stay for good.
        floor = _LEAK + 2 * runtime_for(self._machine.hardware.device, {}).workspace_bytes
        if not self._metered or self._meter.live() - self._explained < floor:
            return {}
        getattr(item, "funcargs", {}).clear()  # pytest drops them a moment later
        gc.collect()
        excess, leaks = self._meter.live() - self._explained, {}
        for owner, held in [*ended, (item.nodeid, excess)]:
            if min(held, excess) >= floor:
                leaks[owner] = min(held, excess)
                excess -= leaks[owner]
        return leaks
