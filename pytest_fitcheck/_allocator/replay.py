"""Replaying a trace against a device's allocator and capacity."""

from __future__ import annotations

from dataclasses import dataclass

from .._core.result import Memory, source_of
from .._core.units import GIB
from .caching import ROUND_LARGE, UNLIMITED, Block, CachingAllocator, PlainAllocator
from .reductions import staging_bytes
from .runtime import Runtime
from .trace import (
    CATEGORIES,
    EMPTY_CACHE,
    GRADIENTS,
    OPTIMIZER_STATE,
    REDUCTION,
    WEIGHTS,
    WORKSPACE,
    Allocation,
    Trace,
)

_TIMELINE_POINTS = 48
_WARMUP_MARGIN = int(1.2 * GIB)  # transformers' caching_allocator_warmup leaves this free


@dataclass
class _Replay:
    """The allocator's counters after each event of one replay, and each allocation's block size."""

    overflowed: bool
    allocated: list[int]
    reserved: list[int]
    sizes: dict[Allocation, int]


def replay(trace: Trace, runtime: Runtime, capacity: int | None, engine: str) -> Memory:
    """Return the memory that ``trace`` takes. It fits exactly if ``required_bytes <= capacity``.

    A reserved peak above the capacity proves nothing, since the allocator gives cached segments
    back before it fails. So the verdict and the peaks come from a replay at the capacity. If that
    overflows, the peaks are those on a device that is large enough.
    """
    limit = UNLIMITED if capacity is None else capacity - runtime.context_bytes
    run = _run(trace, runtime, limit)
    if not runtime.caching:
        need = max(run.allocated, default=0)
    elif run.overflowed:
        need, run = _smallest(trace, runtime, max(run.reserved))
    else:
        need = max(run.reserved, default=0)
        smaller, _ = _smallest(trace, runtime, max(run.allocated, default=0))
        need = min(need, smaller)
    return _figures(trace, run, runtime, need + runtime.context_bytes, engine)


def _smallest(trace: Trace, runtime: Runtime, limit: int) -> tuple[int, _Replay]:
    """Raise ``limit`` by what each replay lacks until one completes, and return both."""
    while (run := _run(trace, runtime, limit)).overflowed:
        limit = max(max(run.reserved), limit + ROUND_LARGE)
    return limit, run


def _run(trace: Trace, runtime: Runtime, limit: int) -> _Replay:
    """Replay a trace once, on an allocator that may reserve ``limit`` bytes."""
    allocator = (CachingAllocator if runtime.caching else PlainAllocator)(runtime.allocator, limit)
    live: dict[Allocation, Block] = {}
    run = _Replay(False, [], [], {})
    for event in trace.events:
        block = live.pop(event, None)
        if block is not None:
            allocator.free(block)
        elif event.kind == EMPTY_CACHE:
            allocator.empty_cache()
        else:
            size = _size(event, runtime, limit) if event.kind else event.size
            if size > 0:
                live[event] = block = allocator.allocate(size, event.stream)
                run.sizes[event] = block.size
        run.allocated.append(allocator.allocated)
        run.reserved.append(allocator.reserved)
    run.overflowed = allocator.overflowed
    return run


def _size(event: Allocation, runtime: Runtime, limit: int) -> int:
    """Return the bytes of an allocation whose size depends on the device."""
    if event.kind == WORKSPACE:
        return runtime.workspace_bytes
    if event.kind == REDUCTION:
        return staging_bytes(event.size, event.columns, runtime.chip) if runtime.chip else 0
    # What is left is transformers' warm-up block, which only a caching allocator gets.
    if not runtime.caching:
        return 0
    total = limit + runtime.context_bytes
    # Only a cap makes a device smaller than the margin, and transformers does not see caps.
    return min(event.size, total - _WARMUP_MARGIN) if total > _WARMUP_MARGIN else event.size


def _figures(trace: Trace, run: _Replay, runtime: Runtime, required: int, engine: str) -> Memory:
    """Return a replay's peaks, breakdown and timeline. The peaks are those of the last step."""
    events, allocated, reserved = trace.events, run.allocated, run.reserved
    if not events:
        return Memory(source=source_of(engine), engine=engine, required_bytes=required)
    start = max(trace.last_step - 1, 0)  # a reset leaves the counters at what is live
    peak = max(range(start, len(events)), key=allocated.__getitem__)
    peak_reserved = max(reserved[start:])

    phases: dict[str, int] = {}
    seen: set[Allocation] = set()
    highest = 0
    for index, event in enumerate(events):
        if event not in seen and (event.phase == "load" or index > start):
            phases[event.phase] = max(phases.get(event.phase, 0), allocated[index])
            highest = max(highest, index, key=allocated.__getitem__)
        seen.add(event)

    breakdown = _live_by_category(events[: peak + 1], run.sizes)
    breakdown["cached_free"] = peak_reserved - allocated[peak]
    breakdown["context"] = runtime.context_bytes
    resident = sum(breakdown[name] for name in (WEIGHTS, OPTIMIZER_STATE, "context"))
    first_update = next((i for i, e in enumerate(events) if e.category == OPTIMIZER_STATE), 0)
    resident += _live_by_category(events[:first_update], run.sizes)[GRADIENTS]

    stride = -(-len(events) // _TIMELINE_POINTS)
    return Memory(
        source=source_of(engine),
        engine=engine,
        required_bytes=required,
        peak_allocated_bytes=allocated[peak],
        peak_reserved_bytes=peak_reserved,
        breakdown=breakdown,
        phases=phases,
        peak_module=events[highest].module or None,
        timeline=[
            [max(allocated[at : at + stride]), max(reserved[at : at + stride])]
            for at in range(0, len(events), stride)
        ],
        resident_bytes=min(resident, required),
    )


def _live_by_category(events: list[Allocation], sizes: dict[Allocation, int]) -> dict[str, int]:
    live: set[Allocation] = set()
    for event in events:
        if event in live:
            live.remove(event)
        else:
            live.add(event)
    totals = dict.fromkeys(CATEGORIES, 0)
    for event in live:
        totals[event.category] += sizes.get(event, 0)
    return totals
