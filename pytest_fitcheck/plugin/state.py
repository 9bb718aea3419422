"""The keys under which the plugin keeps its state."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from .._checker import Checker
    from .._fit import Fit
    from .ruling import Ruling

CHECKER: pytest.StashKey[Checker] = pytest.StashKey()
RULING: pytest.StashKey[Ruling | None] = pytest.StashKey()
FIT: pytest.StashKey[Fit] = pytest.StashKey()
