"""Running one lane's share of a plan."""

from __future__ import annotations

import json
from pathlib import Path

import pytest

from ...._core.errors import InvalidInput, unknown_name
from ...ci.fleet import Lanes


def read_lanes(path: Path) -> Lanes:
    """Return the lanes in a plan's JSON report. Raise ``InvalidInput`` for any other file."""
    try:
        report = json.loads(path.read_bytes())
        lanes = {str(card): list(map(str, tests)) for card, tests in report["lanes"].items()}
        return Lanes(lanes, list(map(str, report["unplaced"])))
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, KeyError, AttributeError):
        raise InvalidInput(f"{path} is not the JSON report of a plan with targets") from None


class LaneHooks:
    """Deselects the tests of other lanes.

    A test that the plan never saw goes to the largest lane, so that it runs somewhere.
    """

    def __init__(self, lanes: Lanes, card: str) -> None:
        if card not in lanes.tests:
            raise unknown_name("lane", card, lanes.tests)
        self._own = set(lanes.tests[card])
        self._planned = {
            test for tests in (*lanes.tests.values(), lanes.unplaced) for test in tests
        }
        self._takes_unplanned = card == list(lanes.tests)[-1]

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        config.hook.pytest_deselected(items=[item for item in items if not self._runs(item.nodeid)])
        items[:] = [item for item in items if self._runs(item.nodeid)]

    def _runs(self, test: str) -> bool:
        return test in self._own or (self._takes_unplanned and test not in self._planned)
