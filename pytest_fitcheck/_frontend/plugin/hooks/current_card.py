"""Making the card that a test was given the one that a bare ``"cuda"`` means."""

from __future__ import annotations

import contextlib
from collections.abc import Generator

import pytest

from ...._core.after_import import when_torch_is_imported
from ...._core.device import Device
from ..state import CARD, DECISION


class CurrentCardHooks:
    """Switches cards for the length of a test. It neither imports torch nor starts CUDA."""

    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        decision = item.stash.get(DECISION, None)
        card = item.stash.get(CARD, decision.devices[0] if decision and decision.devices else None)
        if card and card.index is not None:
            self._undo.enter_context(when_torch_is_imported(lambda: self._switch_to(card)))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        with self._undo:
            return (yield)

    def _switch_to(self, card: Device) -> None:
        from ...._ml.devices import current_card

        self._undo.enter_context(current_card(card))
