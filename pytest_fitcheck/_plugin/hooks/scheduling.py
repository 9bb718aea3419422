"""The hooks that make an xdist worker wait until its test's memory is free."""

from __future__ import annotations

from collections.abc import Generator, Sequence

import pytest

from ..._checker import Checker
from ..._core.decision import Verdict
from ..._core.device import Device, Target
from ..._core.errors import WaitExpired
from ..._scheduling.ledger import Ledger
from ..._scheduling.sharing import Claim
from ..._worker.prober import Progress
from ..lazy_meter import LazyMemoryMeter
from ..settings import Settings
from ..state import CARD, DECISION, halt
from .neighbours import clock_stopped


class SchedulingHooks:
    def __init__(
        self,
        settings: Settings,
        checker: Checker,
        ledger: Ledger,
        meter: LazyMemoryMeter,
        progress: Progress,
    ) -> None:
        self._settings = settings
        self._checker = checker
        self._ledger = ledger
        self._meter = meter
        self._progress = progress

    def lease(self, target: Target, *, whole_host: bool) -> Device:
        """A device all to itself for a real dry run, so that running out of memory is evidence."""
        return self._acquire(
            target, "a dry run", 0, target.count if whole_host else 1, exclusive=True
        )[0]

    def end_lease(self) -> None:
        self._ledger.release()

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        decision = item.stash.get(DECISION, None)
        workload = decision.marks.workload if decision else None
        target = self._checker.local_target(workload.device if workload else None)
        kind = self._checker.kind_of(target.device)
        recorded = self._settings.recorded.need(item.nodeid, kind, target.device) or 0
        peak = recorded > target.device.context_bytes
        if decision is None and not peak:
            self._ledger.work(item.nodeid)
            return
        here = decision.here if decision else None
        need = max(recorded, target.device.context_bytes, (here and here.required_bytes) or 0)
        # A model whose need is not known may need anything.
        blind = bool(here and here.verdict is Verdict.UNKNOWN and here.requested.model and not peak)
        count = workload.gpus if workload and workload.gpus and target.device.kind != "cpu" else 1
        exclusive = blind or bool(workload and workload.exclusive)
        try:
            with clock_stopped(item):
                devices = self._acquire(target, item.nodeid, need, count, exclusive=exclusive)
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
            cards = self._checker.hardware.accelerators or (self._checker.hardware.cpu,)
            held = self._meter.resident()
            self._ledger.release({_key(card): held.get(card.index or 0, 0) for card in cards})
        return report

    def pytest_sessionfinish(self) -> None:
        self._ledger.release({})

    def _acquire(
        self, target: Target, activity: str, size: int, count: int, *, exclusive: bool
    ) -> Sequence[Device]:
        cards = {_key(card): card for card in self._checker.cards_like(target.device, count)}
        capacity = target.capacity_bytes or 0
        claim = Claim(dict.fromkeys(cards, capacity), size, count, exclusive)
        try:
            keys = self._ledger.acquire(
                claim,
                activity,
                self._settings.wait,
                lambda seconds: self._progress(f"waiting for memory for {activity}", seconds),
            )
        finally:
            self._progress(None, 0)
        return [cards[key] for key in keys]


def _key(device: Device) -> str:
    """Workers may see the same card under different indices."""
    return device.uuid or device.torch_device
