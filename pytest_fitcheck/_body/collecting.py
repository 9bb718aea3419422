"""What the sandbox refused while the tests were imported, and which tests that may have changed."""

from __future__ import annotations

from collections.abc import Generator

import pytest

from .._core.findings import Refusal, log_size, read_findings
from .folders import scratch_folder


class ImportRefusals:
    """A plugin of the child. A module whose probe is refused may skip, or define other tests."""

    def __init__(self) -> None:
        self.of_all: tuple[Refusal, ...] = ()
        self._by_collector: dict[pytest.Collector, tuple[Refusal, ...]] = {}

    def of(self, item: pytest.Item) -> tuple[Refusal, ...]:
        """Return the refusals met by a test's own file, and by the conftest files above it."""
        collectors = (node for node in item.listchain() if isinstance(node, pytest.Collector))
        return tuple(each for node in collectors for each in self._by_collector.get(node, ()))

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Session):  # the first conftest files have been imported
            self.of_all = self._by_collector[collector] = read_findings(scratch_folder()).refused

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        start = log_size(scratch_folder())
        report = yield
        if refused := read_findings(scratch_folder(), start).refused:
            self._by_collector[collector] = (*self._by_collector.get(collector, ()), *refused)
            self.of_all += refused
        return report
