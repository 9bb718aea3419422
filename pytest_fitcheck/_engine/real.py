"""Dry runs on the device at hand."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import gc
from typing import Any

import torch

from .._core.device import Device
from .._core.error_kinds import ErrorKind, classify_error
from .._core.replay import replay
from .._core.result import MEASURED, Memory, Outcome, Result
from .._core.runtime import Runtime
from .._core.units import format_size
from .._core.workload import Workload
from .counters import Counters
from .dry_run import DryRun, Observer
from .numerics import Sentry, locate
from .operators import OperatorInfo, map_tensors, tensors_in
from .site import Site
from .tracker import Tracker

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")


def measure(
    workload: Workload, device: Device, capacity: int | None, free_ram: int, others: int | None
) -> Result:
    """``others`` is what other processes held on the card beforehand, if that is known."""
    sentry = Sentry()
    try:
        if device.kind in ("cpu", "mps"):  # MPS has no peak counter, and swaps before it fails
            free = free_ram if device.kind == "cpu" else capacity
            result = _tracked(workload, device, capacity, free, sentry.watching)
        else:
            backend = torch.xpu if device.kind == "xpu" else torch.cuda
            result = _counted(workload, Counters(backend, device, capacity), others, sentry)
        return (
            _with_numerics(result, workload, device, sentry)
            if result.outcome is Outcome.OK
            else result
        )
    finally:
        _return_ram()


def _with_numerics(result: Result, workload: Workload, device: Device, sentry: Sentry) -> Result:
    pretrained = isinstance(workload.model, str) and workload.probe_weights == "pretrained"
    random = not (pretrained or callable(workload.model))
    notes, finding = list(result.notes), None
    if workload.parallel:  # the other ranks would not join a second run
        finding = "it gave non-finite values" if sentry.certain else None
    elif sentry.alarmed:
        gc.collect()
        run = DryRun(workload.replace(compile=False), Site(device))
        finding = locate(
            lambda observer: run.run(lambda: None, observer=observer), certain=sentry.certain
        )
    if random:
        notes.append(
            "numerics were checked on random weights, which proves little about a checkpoint"
        )
        finding = finding and f"{finding} (random weights)"
    if sentry.terms:
        terms = ", ".join(f"{name}={value:.4g}" for name, value in sentry.terms.items())
        notes.append(f"loss terms: {terms}")
    return dataclasses.replace(result, nonfinite=finding, notes=tuple(notes))


class _CpuTracker(Tracker):
    """A CPU without 16-bit instructions multiplies such matrices some fifty times slower than
    fp32 ones. Both ways sum in fp32, so the dry run widens the operands within the kernel."""

    def compute(self, info: OperatorInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        dtypes = {tensor.dtype for tensor in tensors_in(args)} if info.name in _PRODUCTS else ()
        if dtypes in ({torch.float16}, {torch.bfloat16}) and not info.written:
            return info.operator(*map_tensors(torch.Tensor.float, args), **kwargs).to(args[0].dtype)
        return info.operator(*args, **kwargs)


def _tracked(
    workload: Workload, device: Device, capacity: int | None, free: int | None, observer: Observer
) -> Result:
    """Count tensors as operators make them, and refuse the one that would pass the limit."""
    limit = min((size for size in (capacity, free) if size is not None), default=None)
    tracker = (_CpuTracker if device.kind == "cpu" else Tracker)(
        torch.device(device.torch_device).type, limit
    )
    run = DryRun(workload, Site(device, tracker))
    try:
        run.run(tracker.mark_last_step, observer=observer)
    except BaseException as error:
        if not tracker.refused_bytes:
            return run.failure(error)
        if capacity is None or tracker.refused_bytes <= capacity:
            message = (
                f"only {format_size(free)} of RAM is free just now, and the dry run needs more"
            )
            return run.result(Outcome.UNKNOWN, message=message, transient=True)
        return run.result(Outcome.OOM, memory=_more_than(capacity))
    memory = replay(tracker.trace, Runtime(), capacity, MEASURED)
    fits = capacity is None or memory.required_bytes <= capacity
    return run.result(Outcome.OK if fits else Outcome.OOM, memory=memory)


def _counted(workload: Workload, counters: Counters, others: int | None, sentry: Sentry) -> Result:
    run = DryRun(workload, Site(counters.device))
    try:
        counters.start()
        run.run(counters.reset, observer=sentry.watching)
        memory = counters.read()
    except BaseException as error:
        if classify_error(error) is not ErrorKind.OOM:
            return run.failure(error)
        if counters.capacity is None or counters.crowded(others):
            message = "it ran out of memory on a card that other processes were using"
            return run.result(Outcome.UNKNOWN, message=message, transient=True)
        return run.result(Outcome.OOM, memory=_more_than(counters.capacity))
    # Tracking changes what autograd allocates, so the breakdown takes a run of its own.
    gc.collect()
    detail = _tracked(workload, counters.device, None, None, contextlib.nullcontext).memory
    if detail is not None:
        allocated, reserved = memory.peak_allocated_bytes or 0, memory.peak_reserved_bytes or 0
        unseen = max(allocated - (detail.peak_allocated_bytes or 0), 0)
        breakdown = {
            **detail.breakdown,
            "temporaries": detail.breakdown["temporaries"] + unseen,
            "cached_free": reserved - allocated,
            "context": counters.device.context_bytes,
        }
        memory = dataclasses.replace(
            memory, breakdown=breakdown, phases=detail.phases, peak_module=detail.peak_module
        )
    return run.result(Outcome.OK, memory=memory)


def _more_than(capacity: int) -> Memory:
    return Memory(source=MEASURED, required_bytes=capacity + 1, at_least=True)


def _return_ram() -> None:
    """The worker lives on while the test runs, and glibc would keep its freed heap."""
    gc.collect()
    with contextlib.suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
