"""What the parts of the plugin share: stash keys, and the record on each report."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn

import pytest

if TYPE_CHECKING:
    from .._checker import Checker
    from .._core.device import Device
    from .._fit import Fit
    from .item_decision import ItemDecision

CHECKER: pytest.StashKey[Checker] = pytest.StashKey()
DECISION: pytest.StashKey[ItemDecision | None] = pytest.StashKey()
FIT: pytest.StashKey[Fit] = pytest.StashKey()
CARD: pytest.StashKey[Device] = pytest.StashKey()
"""The first device that a test was granted."""
PEAK: pytest.StashKey[int] = pytest.StashKey()
HALT: pytest.StashKey[tuple[BaseException, str | None]] = pytest.StashKey()


def halt(item: pytest.Item, outcome: BaseException, status: str | None = None) -> NoReturn:
    """End a test in its setup. ``status`` is a word of its own to report a skip under."""
    item.stash[HALT] = outcome, status
    raise outcome


def record_of(report: pytest.TestReport) -> dict[str, Any]:
    """fitcheck's part of a report. It holds plain data, which xdist carries along."""
    record: dict[str, Any] = vars(report).setdefault("fitcheck", {})
    return record
