"""Dry-run ML tests against real or simulated hardware. PYTEST_DONT_REWRITE

pytest imports this package in every run, so its names load on first use.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._control.decide.batch_search import BatchPlan as BatchPlan
    from ._core.decision import Attempt as Attempt
    from ._core.decision import Decision as Decision
    from ._core.decision import Verdict as Verdict
    from ._core.device import Device as Device
    from ._core.device import Hardware as Hardware
    from ._core.error_kinds import ErrorKind as ErrorKind
    from ._core.error_kinds import classify_error as classify_error
    from ._core.errors import DoesNotFit as DoesNotFit
    from ._core.errors import FitcheckError as FitcheckError
    from ._core.errors import InvalidInput as InvalidInput
    from ._core.errors import Undecidable as Undecidable
    from ._core.errors import Unsupported as Unsupported
    from ._core.result import ModelProfile as ModelProfile
    from ._core.workload import Workload as Workload
    from ._frontend.api import check as check
    from ._frontend.api import find_batch_size as find_batch_size
    from ._frontend.api import load as load
    from ._frontend.api import profile_hardware as profile_hardware
    from ._frontend.api import profile_model as profile_model
    from ._frontend.fit import Fit as Fit
    from ._ml.datasets.api import profile_dataset as profile_dataset
    from ._ml.datasets.summary import DatasetProfile as DatasetProfile
    from ._ml.watch.watch import Watch as Watch

_HOMES = {
    "Attempt": "._core.decision",
    "BatchPlan": "._control.decide.batch_search",
    "DatasetProfile": "._ml.datasets.summary",
    "Decision": "._core.decision",
    "Device": "._core.device",
    "DoesNotFit": "._core.errors",
    "ErrorKind": "._core.error_kinds",
    "Fit": "._frontend.fit",
    "FitcheckError": "._core.errors",
    "Hardware": "._core.device",
    "InvalidInput": "._core.errors",
    "ModelProfile": "._core.result",
    "Undecidable": "._core.errors",
    "Unsupported": "._core.errors",
    "Verdict": "._core.decision",
    "Watch": "._ml.watch.watch",
    "Workload": "._core.workload",
    "check": "._frontend.api",
    "classify_error": "._core.error_kinds",
    "find_batch_size": "._frontend.api",
    "load": "._frontend.api",
    "profile_dataset": "._ml.datasets.api",
    "profile_hardware": "._frontend.api",
    "profile_model": "._frontend.api",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
