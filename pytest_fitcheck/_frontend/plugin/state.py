"""What the parts of the plugin share: stash keys, and the record on each report."""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

import pytest

from ..._core.records import ReportRecord

if TYPE_CHECKING:
    from ..._core.device import Device
    from ..._core.hardware.machine import Machine
    from ..fit import Fit
    from .item_decision import ItemDecision

MACHINE: pytest.StashKey[Machine] = pytest.StashKey()
DECISION: pytest.StashKey[ItemDecision | None] = pytest.StashKey()
FIT: pytest.StashKey[Fit] = pytest.StashKey()
CARD: pytest.StashKey[Device] = pytest.StashKey()
"""The first device that a test was granted."""
PEAK: pytest.StashKey[int] = pytest.StashKey()
HALT: pytest.StashKey[tuple[BaseException, str | None]] = pytest.StashKey()
"""What ``halt`` raised, and its status."""


def halt(item: pytest.Item, outcome: BaseException, status: str | None = None) -> NoReturn:
    """End a test in its setup. ``status`` is a word of its own to report a skip under."""
    item.stash[HALT] = outcome, status
    raise outcome


def record_of(report: pytest.TestReport) -> ReportRecord:
    """Return fitcheck's part of a report, to write to. xdist carries it to the controller."""
    record: ReportRecord = vars(report).setdefault("fitcheck", {})
    return record


def record_in(report: pytest.TestReport) -> ReportRecord:
    """Return fitcheck's part of a report, or an empty record, and leave the report as it is."""
    record: ReportRecord = vars(report).get("fitcheck", ReportRecord())
    return record
