"""The functions that work without pytest."""

from __future__ import annotations

import atexit
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from .._control.checker import Checker, CheckerSettings, make_checker
from .._control.decide.batch_search import MAX_BATCH, BatchPlan, candidate_sizes, search_callable
from .._control.decide.decide import describe_result
from .._control.decide.fallback_search import Limits
from .._control.decide.permissions import Permissions
from .._control.engines import PROBES, require_virtual_gpu
from .._control.launch.virtual_workers import VirtualWorkers
from .._control.launch.worker import Worker
from .._control.prober import host_worker
from .._core.decision import Decision
from .._core.device import Hardware, Target
from .._core.errors import DoesNotFit, InvalidInput, Undecidable, Unsupported, unknown_name
from .._core.hardware.support import serves
from .._core.result import ModelProfile, Outcome, Result
from .._core.units import parse_size
from .._core.workload import Workload, open_sizes
from .fit import ASSIGNED, Fit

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
    if workload.body:
        raise InvalidInput("body=True dry-runs a test, so it works only in a mark, under pytest")
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise InvalidInput(f"timeout must be a positive number of seconds, not {timeout!r}")
    with _checker(memory, probe, timeout=timeout) as checker:
        permissions = Permissions("safe" if workload.heal is None else workload.heal)
        return checker.decide(workload, _target(checker, target), permissions)


def find_batch_size(
    subject: Workload | Callable[[int], object],
    *,
    minimum: int = 1,
    maximum: int = MAX_BATCH,
    margin: float | None = None,
    effective_batch: int | None = None,
    target: str | None = None,
    memory: int | str | None = None,
    probe: str = "auto",
) -> BatchPlan:
    """Return the largest batch that fits, for a workload or for a callable that takes a batch size.

    ``margin`` is the share of the capacity that a workload leaves free (default 0.1), or the
    share taken off a callable's largest batch (default 0). With ``effective_batch``, batch times
    accumulation equals it exactly. Only running out of memory shrinks the batch: any other error
    is raised, and so is ``DoesNotFit`` if even the minimum is too large.
    """
    sizes = candidate_sizes(minimum, maximum, effective_batch)
    if margin is not None and not (isinstance(margin, int | float) and 0 <= margin < 1):
        raise InvalidInput(f"margin must be from 0 to under 1, not {margin!r}")
    accumulation, detail = 1, ""
    if callable(subject):
        if target or memory:
            raise InvalidInput("a callable runs here and now; target and memory need a Workload")
        size, tried = search_callable(subject, sizes, margin or 0)
    else:
        _require_workload(subject)
        limits = Limits() if margin is None else Limits(headroom=margin)
        with _checker(memory, probe, limits=limits) as checker:
            workload, last = checker.settle_length(subject)
            if last.outcome is not Outcome.OK:
                raise _as_error(last)
            place = _target(checker, target)
            size, attempts = checker.search_batch(workload, place, sizes, effective_batch)
        last, tried = attempts[-1].result, [attempt.workload.batch_size for attempt in attempts]
        if last.outcome not in (Outcome.OK, Outcome.OOM):
            raise _as_error(last)
        accumulation, detail = subject.grad_accum, f": it {describe_result(last, place)}"
        detail += f", and the margin is {limits.headroom:.0%}" if attempts[-1].tight else ""
    if size is None:
        raise DoesNotFit(f"even a batch of {sizes[0]} does not fit{detail}")
    accumulation = effective_batch // size if effective_batch else accumulation
    return BatchPlan(size, accumulation, size * accumulation, tuple(tried))


def with_numbers(workload: Workload) -> Workload:
    """Return the workload with ``"max"`` and ``"p95"`` worked out here, and nothing healed."""
    if not open_sizes(workload):
        return workload
    with _checker() as checker:
        workload, lengths = checker.settle_length(workload)
        if lengths.outcome is not Outcome.OK:
            raise _as_error(lengths)
        if workload.batch_size != "max":
            return workload
        size, _ = checker.search_batch(
            workload, checker.machine.local_target(), range(1, MAX_BATCH + 1)
        )
    return workload.replace(batch_size=size or 1)


def load(workload: Workload, *, weights: str = "pretrained") -> nn.Module:
    """Build a workload's model on this machine, as ``fit.load()`` does, without checking it."""
    _require_workload(workload)
    devices = [device for device in ASSIGNED.get() if serves(device, workload.device)]
    fit = Fit(with_numbers(workload.replace(batch_size=1)), devices=devices)
    model: nn.Module = fit.load(weights=weights)
    return model


def profile_hardware() -> Hardware:
    """Return this machine's accelerators, CPU and RAM. torch is imported only in a worker."""
    with _checker() as checker:
        return checker.machine.hardware


def profile_model(
    model: object, *, task: str | None = None, lora: bool | int | Mapping[str, object] = False
) -> ModelProfile:
    """Return facts about anything that the ``model`` field accepts. No weights are downloaded."""
    with _checker() as checker:
        workload = Workload(model, task=task, lora=lora)
        result = checker.prober.profile_model(workload, checker.machine.local_target("cpu"))
    if result.outcome is not Outcome.OK or result.model is None:
        raise _as_error(result)
    return result.model


@functools.cache
def _shared_worker() -> Worker:
    """Return the worker that all calls share, since starting one takes seconds."""
    worker = host_worker()
    atexit.register(worker.close)
    return worker


@functools.cache
def _shared_virtual_workers() -> VirtualWorkers:
    workers = VirtualWorkers()
    atexit.register(workers.close)
    return workers


@contextlib.contextmanager
def _checker(
    memory: int | str | None = None,
    probe: str = "auto",
    *,
    timeout: float = CheckerSettings.timeout,
    limits: Limits | None = None,
) -> Iterator[Checker]:
    """Yield a checker on the shared workers, which one thread uses at a time."""
    if probe not in PROBES:
        raise unknown_name("probe", probe, PROBES)
    cap = None if memory is None else parse_size(memory)
    with _ONE_AT_A_TIME:
        settings = CheckerSettings(
            probe=probe, cap_bytes=cap, timeout=timeout, limits=limits or Limits()
        )
        checker = make_checker(settings, _shared_worker(), _shared_virtual_workers())
        try:
            yield checker
        finally:
            checker.lease.release()


def _target(checker: Checker, name: str | None) -> Target:
    if name is not None and not isinstance(name, str):
        raise InvalidInput(f"target must be the name of one card, such as 't4', not {name!r}")
    target = checker.machine.local_target() if name is None else checker.machine.named_target(name)
    if checker.settings.probe == "virtual":
        require_virtual_gpu([target])
    return target


def _require_workload(value: object) -> None:
    if not isinstance(value, Workload):
        raise InvalidInput(f"expected a Workload, as in Workload(model=...), not {value!r}")


def _as_error(result: Result) -> Exception:
    kinds = {Outcome.INVALID: InvalidInput, Outcome.UNSUPPORTED: Unsupported}
    return kinds.get(result.outcome, Undecidable)(result.message)
