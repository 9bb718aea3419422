"""The allocations and frees of one run, in order, free of any one card's sizes."""

from __future__ import annotations

from dataclasses import dataclass, field

WEIGHTS, GRADIENTS, OPTIMIZER_STATE = "weights", "gradients", "optimizer_state"
ACTIVATIONS, KV_CACHE, TEMPORARIES = "activations", "kv_cache", "temporaries"
CATEGORIES = (WEIGHTS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS, KV_CACHE, TEMPORARIES)

# What an allocation is, where its size is not the whole story.
TENSOR, WORKSPACE, WARMUP, EMPTY_CACHE, REDUCTION = range(5)


class Allocation:
    """One storage. It stands in a trace once when it is made, and again when it is freed."""

    __slots__ = ("category", "columns", "kind", "module", "phase", "size", "stream")

    def __init__(
        self, size: int, phase: str, category: str, module: str, kind: int = TENSOR, stream: int = 0
    ):
        self.stream = stream
        self.columns = 0
        """Of a ``REDUCTION``, whose ``size`` counts the rows that it sums."""
        self.size = size
        self.phase = phase
        self.category = category
        self.module = module
        self.kind = kind


@dataclass
class Trace:
    events: list[Allocation] = field(default_factory=list)
    last_step: int = 0
    """The index of the first event of the last step, where peak counters are reset."""


def rescaled(trace: Trace, prime: int, batch_size: int) -> Trace:
    """The likely trace at another batch size, from one whose batch size was ``prime``.

    Few other dimensions are multiples of a large prime, so its factors in a size are the batch's.
    """
    copies = {}
    for event in dict.fromkeys(trace.events):
        size, scale = event.size, 1
        while size and size % prime == 0 and event.category in (ACTIVATIONS, KV_CACHE, TEMPORARIES):
            size, scale = size // prime, scale * batch_size
        copies[event] = Allocation(
            size * scale, event.phase, event.category, event.module, event.kind
        )
        copies[event].columns = event.columns
    return Trace([copies[event] for event in trace.events], trace.last_step)
