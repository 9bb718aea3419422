"""Running a trace through the allocator's model once: in Python, or in C if that is loaded."""

from __future__ import annotations

import contextlib
import ctypes
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import Unsupported
from ..native import built_once, compile_c, find_compiler
from ..units import GIB
from .caching import UNLIMITED, Block, CachingAllocator, PlainAllocator
from .reductions import staging_bytes
from .runtime import Runtime
from .trace import EMPTY_CACHE, REDUCTION, WORKSPACE, Trace

_WARMUP_MARGIN = int(1.2 * GIB)  # transformers' caching_allocator_warmup leaves this free
_MOST_IN_C = 1 << 61  # bytes, so that no sum overflows 64 bits

_compiled: Callable[..., int] | None = None


def load_compiled() -> bool:
    """Make later passes some twenty times faster, if there is a C compiler. Return whether so."""
    global _compiled
    if _compiled is None:
        source = Path(__file__).with_name("compiled.c")
        options = ("-O2", "-shared", str(source), "-o", "replay.so")
        with contextlib.suppress(Unsupported, OSError):
            folder = built_once(
                "replay", [source], lambda draft: compile_c(find_compiler(), draft, *options)
            )
            _compiled = ctypes.CDLL(str(folder / "replay.so")).replay
    return _compiled is not None


@dataclass
class Pass:
    """The allocator's counters after each event of a trace, and each allocation's block size."""

    overflowed: bool
    allocated: Sequence[int]
    reserved: Sequence[int]
    block_sizes: Sequence[int]


class Passes:
    """Runs one trace on one runtime, with any limit. Allocations are numbered as they are made."""

    def __init__(self, trace: Trace, runtime: Runtime) -> None:
        self.runtime = runtime
        self.allocations = list(dict.fromkeys(trace.events))
        numbers = dict(zip(self.allocations, range(len(self.allocations)), strict=True))
        self.events = array("q", map(numbers.__getitem__, trace.events))
        self._requests = [allocation.size for allocation in self.allocations]
        self._by_device = [number for number, each in enumerate(self.allocations) if each.kind]
        streams: dict[int, int] = {}
        self._streams = array(
            "q", [streams.setdefault(a.stream, len(streams)) for a in self.allocations]
        )
        self._stream_count = len(streams)

    def run(self, limit: int) -> Pass:
        """Return a pass on an allocator that may reserve ``limit`` bytes."""
        requests, settings = self._requests.copy(), self.runtime.allocator
        for number in self._by_device:
            requests[number] = self._size(number, limit)
        usual = not settings.expandable_segments and settings.max_split_bytes == UNLIMITED
        if _compiled and usual and self.runtime.caching and sum(requests) < _MOST_IN_C:
            return self._in_c(_compiled, array("q", requests), min(limit, 2 * _MOST_IN_C))
        return self._in_python(requests, limit)

    def _in_python(self, requests: list[int], limit: int) -> Pass:
        kind = CachingAllocator if self.runtime.caching else PlainAllocator
        allocator = kind(self.runtime.allocator, limit)
        live: dict[int, Block] = {}
        allocated, reserved, sizes = [], [], [0] * len(requests)
        for number in self.events:
            if block := live.pop(number, None):
                allocator.free(block)
            elif requests[number] < 0:
                allocator.empty_cache()
            elif requests[number]:
                block = live[number] = allocator.allocate(requests[number], self._streams[number])
                sizes[number] = block.size
            allocated.append(allocator.allocated)
            reserved.append(allocator.reserved)
        return Pass(allocator.overflowed, allocated, reserved, sizes)

    def _in_c(self, function: Callable[..., int], requests: array[int], limit: int) -> Pass:
        results = [
            array("q", bytes(8 * len(each))) for each in (self.events, self.events, requests)
        ]
        arguments: list[int | array[int]] = [len(self.events), self.events, len(requests), requests]
        arguments += [self._stream_count, self._streams, limit, self.runtime.allocator.oldest_first]
        overflowed = function(
            *(
                ctypes.c_int64(each)
                if isinstance(each, int)
                else ctypes.c_void_p(each.buffer_info()[0])
                for each in (*arguments, *results)
            )
        )
        return Pass(bool(overflowed), *results)

    def _size(self, number: int, limit: int) -> int:
        """Return the bytes of an allocation whose size depends on the device, or -1 for none."""
        event, runtime = self.allocations[number], self.runtime
        if event.kind == EMPTY_CACHE:
            return -1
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
