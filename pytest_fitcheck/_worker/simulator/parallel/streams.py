"""Streams for the meta device. torch's allocator keeps a separate cache for each stream."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace

import torch

from ...._ml.tracing.tracker import Tracker


class _Stream(torch.cpu.Stream):
    """Waits for nothing, as the CPU's does, but has a number of its own."""

    number = 0

    def record_event(self) -> torch.cpu.Event:  # type: ignore[override]
        return torch.cpu.Event()


def device_module(tracker: Tracker) -> SimpleNamespace:
    """Return a ``torch.meta`` whose current stream is the one that the tracker allocates on.

    FSDP frees across streams by events and never by ``record_stream``, so a block returns to its
    own stream's cache at once.
    """
    streams = [_Stream()]

    def new_stream(priority: int = 0) -> _Stream:
        streams.append(_Stream())
        streams[-1].number = len(streams) - 1
        return streams[-1]

    @contextlib.contextmanager
    def on_stream(stream: _Stream) -> Iterator[None]:
        outer, tracker.stream = tracker.stream, stream.number
        try:
            yield
        finally:
            tracker.stream = outer

    own = {
        "is_initialized": lambda: True,
        "Stream": new_stream,
        "stream": on_stream,
        "current_stream": lambda device=None: streams[tracker.stream],
    }
    return SimpleNamespace(**vars(torch.cpu) | own)
