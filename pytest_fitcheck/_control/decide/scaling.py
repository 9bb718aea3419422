"""What more a sharded workload may need: more cards, or more memory if its routing is uneven."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from ..._core.device import Target
from ..._core.result import Outcome, Result, origin
from ..._core.units import format_size
from ..._core.workload import Workload
from .fallback_search import Limits

_MAX_RANKS = 1024


def cards_needed(
    workload: Workload,
    target: Target,
    probe: Callable[[Workload, Target], Result],
    limits: Limits,
) -> str:
    """Return a sentence on how many of the target's cards would hold the workload.

    The number of ranks is doubled until a simulation leaves the headroom free.
    """
    if workload.parallel == "ddp":
        return "more cards would not help, since DDP keeps a whole copy on each"
    ranks, need = workload.gpus or 1, None
    budget = limits.budget(target.capacity_bytes) or 0
    while (ranks := ranks * 2) <= _MAX_RANKS:
        larger = dataclasses.replace(target, count=ranks, local=False)
        result = probe(workload.replace(gpus=ranks), larger)
        if result.memory is None:
            break
        if result.outcome is Outcome.OK and result.memory.required_bytes <= budget:
            source = origin(result.source, result.engine)
            return f"{ranks} such cards would hold it, with gpus={ranks} ({source})"
        if result.memory.at_least and workload.parallel == "device_map":
            continue  # it still spills, by an amount that is not known
        # Each doubling saves about half of what the previous one saved, so all later ones
        # together save about as much as this one. Give up if even twice that is too little.
        before, need = need, result.memory.required_bytes
        if before is not None and need - 2 * max(before - need, 0) > budget:
            break
    return "no number of such cards would hold it"


def routing_note(worst: Result, target: Target) -> str:
    """Return the note for expert parallelism. ``worst`` is a run with all tokens on one rank."""
    note = "routing is not known, so the figures are for tokens balanced over the experts' ranks"
    if worst.memory is None:
        return f"{note}; the worst case has no figure: {worst.message}"
    need = worst.memory.required_bytes
    fits = "which does not fit" if need > (target.capacity_bytes or need) else "which fits too"
    return f"{note}; at worst, one rank gets them all and needs {format_size(need)}, {fits}"
