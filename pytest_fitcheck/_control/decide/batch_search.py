"""The largest batch that fits, for a workload or for any callable."""

from __future__ import annotations

import gc
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..._core.backends import started_modules
from ..._core.decision import Strategy
from ..._core.error_kinds import ErrorKind, classify_error
from ..._core.errors import InvalidInput, require_count
from ..._core.result import Outcome
from ..._core.search import divisors, largest_passing
from ..._core.workload import Workload
from .fallback_search import Probe
from .search_step import SearchStep, exact_need, make_step

MAX_BATCH = 1024


@dataclass(frozen=True)
class BatchPlan:
    """The answer of ``find_batch_size()``."""

    batch_size: int
    grad_accum: int
    effective_batch: int
    tried: tuple[int, ...]
    """The batch sizes that were run, in order."""


def candidate_sizes(minimum: int, maximum: int, effective_batch: int | None) -> Sequence[int]:
    """Return the batch sizes to search, ascending. Raise ``InvalidInput`` if there are none.

    With an ``effective_batch`` they are its divisors, so that accumulation reaches it exactly.
    """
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


# torch says these when no algorithm's workspace fits (Conv_v7.cpp and Conv_v8.cpp), as well as
# when cuDNN cannot do the operation at all.
_CUDNN_GIVES_UP = re.compile(
    "Unable to find a valid cuDNN algorithm|unable to find an engine|CUDNN_STATUS_NOT_SUPPORTED"
)


class _Stopped(Exception):
    """A dry run failed for another reason than memory."""


def search_workload(
    workload_at: Callable[[int], Workload],
    sizes: Sequence[int],
    probe: Probe,
    budget: int | None,
    guess: int | None,
) -> tuple[int | None, list[SearchStep]]:
    """Return the largest batch size that needs at most ``budget``, and the steps of the search.

    The size is ``None`` if none fits, or if the last step failed for another reason than memory.
    """
    steps: list[SearchStep] = []

    def measure(size: int) -> tuple[bool, int | None]:
        workload = workload_at(size)
        step = make_step(workload, Strategy.BATCH_SEARCH, probe(workload), budget)
        steps.append(step)
        if step.result.outcome not in (Outcome.OK, Outcome.OOM):
            raise _Stopped
        return step.passed, exact_need(step.result)

    try:
        return largest_passing(sizes, measure, budget=budget, guess=guess or sizes[0]), steps
    except _Stopped:
        return None, steps


def search_callable(
    run: Callable[[int], object], sizes: Sequence[int], margin: float
) -> tuple[int | None, list[int]]:
    """Return the largest batch size that ``run`` takes, less ``margin``, and the sizes tried.

    The search doubles and then bisects, since a batch far too large can crash the host. A
    callable's memory is not measured, so the margin is taken off the size itself.
    """
    tried: list[int] = []

    def measure(size: int) -> tuple[bool, None]:
        tried.append(size)
        try:
            run(size)
        except Exception as error:
            # The first size is the smallest, so any later failure comes with the size.
            may_be_full = len(tried) > 1 and _CUDNN_GIVES_UP.search(str(error))
            if classify_error(error) not in (ErrorKind.OOM, ErrorKind.HOST_OOM) and not may_be_full:
                raise
        else:
            return True, None
        # Outside the except block, the traceback no longer keeps the call's tensors alive.
        release_cached_memory()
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
    for backend in started_modules():
        backend.empty_cache()
