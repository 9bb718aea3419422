"""The functions that work without pytest."""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ._checker import PROBES, Checker, CheckerSettings
from ._fit import Fit
from .core.decision import Decision
from .core.device import Hardware, Target
from .core.errors import InvalidInput, Undecidable, Unsupported, unknown_name
from .core.permissions import Permissions
from .core.result import ModelProfile, Outcome, Result
from .core.units import parse_size
from .core.workload import Workload
from .probe.client import Worker
from .probe.prober import host_worker

if TYPE_CHECKING:
    from torch import nn

_ONE_AT_A_TIME = threading.RLock()


def check(
    workload: Workload,
    *,
    target: str | None = None,
    memory: int | str | None = None,
    probe: str = "auto",
    timeout: float = 300.0,
) -> Decision:
    """Decide for a workload as ``--fitcheck`` would for a test that takes ``fit``.

    ``target`` names a card from the catalogue, or ``"cpu"``; the default is this machine.
    ``memory`` caps its capacity.
    """
    _require_workload(workload)
    with _checker(memory, probe, timeout) as checker:
        leave = Permissions("safe" if workload.heal is None else workload.heal)
        return checker.decide(workload, _target(checker, target), leave)


def load(workload: Workload, *, weights: str = "pretrained") -> nn.Module:
    """Build a workload's model on this machine, as ``fit.load()`` does, without checking it."""
    _require_workload(workload)
    model: nn.Module = Fit(workload).load(weights=weights)
    return model


def profile_hardware() -> Hardware:
    """This machine's accelerators, CPU and RAM. torch is imported only in another process."""
    with _checker() as checker:
        return checker.hardware


def profile_model(model: Any, *, task: str | None = None, lora: Any = False) -> ModelProfile:
    """Facts about anything that the ``model`` field accepts. No weights are downloaded."""
    with _checker() as checker:
        workload = Workload(model, task=task, lora=lora)
        result = checker.prober.profile_model(workload, checker.local_target("cpu"))
    if result.outcome is not Outcome.OK or result.model is None:
        raise _as_error(result)
    return result.model


@functools.cache
def _shared_worker() -> Worker:
    """Starting a worker takes seconds, so calls share one until the interpreter exits."""
    worker = host_worker()
    atexit.register(worker.close)
    return worker


@contextlib.contextmanager
def _checker(memory: Any = None, probe: str = "auto", timeout: float = 300.0) -> Iterator[Checker]:
    if probe not in PROBES:
        raise unknown_name("probe", probe, PROBES)
    cap = None if memory is None else parse_size(memory)
    settings = CheckerSettings(probe=probe, cap_bytes=cap, timeout=timeout)
    with _ONE_AT_A_TIME:
        checker = Checker(settings, worker=_shared_worker())
        try:
            yield checker
        finally:
            checker.release_card()


def _target(checker: Checker, name: str | None) -> Target:
    if name is not None and not isinstance(name, str):
        raise InvalidInput(f"target must be the name of one card, such as 't4', not {name!r}")
    return checker.local_target() if name is None else checker.named_target(name)


def _require_workload(value: object) -> None:
    if not isinstance(value, Workload):
        raise InvalidInput(f"expected a Workload, as in Workload(model=...), not {value!r}")


def _as_error(result: Result) -> Exception:
    kinds = {Outcome.INVALID: InvalidInput, Outcome.UNSUPPORTED: Unsupported}
    return kinds.get(result.outcome, Undecidable)(result.message)
