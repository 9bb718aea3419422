"""The largest batch that fits, for a workload or for any callable."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .._core.error_kinds import ErrorKind, classify_error
from .._core.errors import InvalidInput, require_count
from .._core.result import Outcome
from .._core.search import divisors, largest_passing
from .._core.workload import Workload
from .fallback_search import Probe
from .search_step import SearchStep, exact_need, make_step

MAX_BATCH = 1024


@dataclass(frozen=True)
class BatchPlan:
    batch_size: int
    grad_accum: int
    effective_batch: int
    tried: tuple[int, ...]
    """The batch sizes that were run, in order."""


def candidates(minimum: int, maximum: int, effective_batch: int | None) -> Sequence[int]:
    """The sizes worth trying. With a target effective batch, only its divisors keep it exact."""
    minimum, maximum = require_count("minimum", minimum), require_count("maximum", maximum)
    if minimum > maximum:
        raise InvalidInput(f"minimum={minimum} is over maximum={maximum}")
    if effective_batch is None:
        return range(minimum, maximum + 1)
    sizes = [
        size
        for size in divisors(require_count("effective_batch", effective_batch))
        if minimum <= size <= maximum
    ]
    if not sizes:
        raise InvalidInput(f"no batch from {minimum} to {maximum} divides {effective_batch}")
    return sizes


class _Stopped(Exception):
    """A dry run failed for another reason than memory."""


def search_workload(
    at: Callable[[int], Workload],
    sizes: Sequence[int],
    probe: Probe,
    budget: int | None,
    guess: int | None,
) -> tuple[int | None, list[SearchStep]]:
    """The largest size that needs at most ``budget``, and the trials that showed it.

    It is ``None`` if none does, or if the last trial failed for another reason than memory.
    """
    trials: list[SearchStep] = []

    def measure(size: int) -> tuple[bool, int | None]:
        workload = at(size)
        trial = make_step(workload, "batch search", probe(workload), budget)
        trials.append(trial)
        if trial.result.outcome not in (Outcome.OK, Outcome.OOM):
            raise _Stopped
        return trial.passed, exact_need(trial.result)

    try:
        return largest_passing(sizes, measure, budget=budget, guess=guess or sizes[0]), trials
    except _Stopped:
        return None, trials


def search_callable(
    run: Callable[[int], object], sizes: Sequence[int], margin: float
) -> tuple[int | None, list[int]]:
    """Doubles and then bisects, since a batch far too large can take a host down.

    A callable tells nothing of its memory, so ``margin`` comes off the size itself.
    """
    tried: list[int] = []

    def measure(size: int) -> tuple[bool, None]:
        tried.append(size)
        try:
            run(size)
        except Exception as error:
            if classify_error(error) not in (ErrorKind.OOM, ErrorKind.HOST_OOM):
                raise
        else:
            return True, None
        release_cached_memory()  # only here is the traceback gone, and its tensors with it
        return False, None

    passed, index = -1, 0
    while measure(sizes[index])[0]:
        if index == len(sizes) - 1:
            return sizes[index], tried
        passed, index = index, min(2 * index + 1, len(sizes) - 1)
    if passed < 0:
        return None, tried
    edge = largest_passing(sizes[passed + 1 : index], measure, budget=None) or sizes[passed]
    safe = (size for size in reversed(sizes[:index]) if size <= edge * (1 - margin))
    return next(safe, sizes[0]), tried


def release_cached_memory() -> None:
    """Free what is unreachable, and empty torch's cache if this process has a device in use."""
    gc.collect()
    for name in ("cuda", "xpu"):
        backend = getattr(sys.modules.get("torch"), name, None)
        if backend is not None and backend.is_initialized():
            backend.empty_cache()
