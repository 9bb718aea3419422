"""What the fixtures ``fit`` and ``fit_hardware`` return. ``plugin.py`` declares them."""

from __future__ import annotations

import unittest

import pytest

from ..._core.device import Hardware
from ..._core.errors import FitcheckError
from ..._core.workload import Workload, open_sizes
from ..fit import Fit
from .hooks.neighbours import excuse_from_health_check
from .marker import read_marks
from .state import DECISION, FIT, MACHINE


def make_fit(request: pytest.FixtureRequest) -> Fit:
    """Return the value of ``fit``: healed under fitcheck, and else as the mark gives it."""
    item = request.node
    decision = item.stash.get(DECISION, None)
    if decision is None:
        fit = Fit(_requested(item))
    else:
        known = decision.deciding.effective  # spares the test from reading the config again
        fit = Fit(
            decision.effective, devices=decision.devices, changes=decision.changes, known=known
        )
    item.stash[FIT] = fit
    excuse_from_health_check(item)
    if isinstance(request.instance, unittest.TestCase) and not hasattr(
        type(request.instance), "fit"
    ):
        vars(request.instance)["fit"] = fit  # its methods cannot take fixtures
    return fit


def find_hardware(config: pytest.Config) -> Hardware:
    """Return the value of ``fit_hardware``: the run's own profile, if fitcheck is on."""
    if MACHINE in config.stash:
        return config.stash[MACHINE].hardware
    from ..api import profile_hardware

    return profile_hardware()


def _requested(item: pytest.Item) -> Workload:
    try:
        marks = read_marks(item)
        workload = marks.workload if marks else Workload()
        if open_sizes(workload):
            from ..api import with_numbers

            workload = with_numbers(workload)
    except FitcheckError as error:
        raise pytest.fail.Exception(f"fitcheck: {error}", pytrace=False) from None
    return workload
