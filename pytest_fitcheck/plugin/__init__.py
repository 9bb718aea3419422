"""The pytest entry point. PYTEST_DONT_REWRITE

Every pytest run loads this module, so it imports the rest only once fitcheck is asked for.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from . import options

if TYPE_CHECKING:
    from .._fit import Fit
    from ..core.device import Hardware


def pytest_addoption(parser: pytest.Parser) -> None:
    options.add_to(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "fits(model=None, **fields): what the test asks of the hardware. Under --fitcheck it is "
        "dry-run first, and healed or skipped if it cannot run.",
    )
    if options.is_on(config):
        from .activation import activate

        activate(config)


@pytest.fixture
def fit(request: pytest.FixtureRequest) -> Fit:
    """The effective fields of the ``fits`` mark, with ``device``, ``dtype`` and ``load()``."""
    from .fixtures import make_fit

    return make_fit(request)


@pytest.fixture(scope="session")
def fit_hardware(request: pytest.FixtureRequest) -> Hardware:
    """This machine's accelerators, CPU, RAM and library versions."""
    from .fixtures import find_hardware

    return find_hardware(request.config)
