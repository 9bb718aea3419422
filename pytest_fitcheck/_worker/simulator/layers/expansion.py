"""Turning the trace of a five-layer model into that of a deeper one.

The first and the last layer may differ from the rest. The three between have to allocate alike, and
wherever the middle one's events occur, the next layer's have to follow in the same order. Each such
stretch is then repeated for the layers that were left out.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from ...._core.allocator.trace import Allocation, Trace

TRACED_LAYERS = 5
_INNER, _MIDDLE = (1, 2, 3), 2

_Key = tuple[int, bool]
"""An allocation's number within its layer, and whether the event is its release."""


class NotRepeating(Exception):
    """The short model does not stand for the whole one, which has to be traced."""


class _Stretch(NamedTuple):
    """Events that recur for each layer, in rising order if ``step`` is 1, and falling if -1."""

    start: int
    end: int
    step: int


def expand(
    trace: Trace, extra: int, renamed: Callable[[str, int], str]
) -> tuple[Trace, Callable[[int], int]]:
    """Return the trace with ``extra`` more layers, and a function that maps event indices to it.

    ``renamed`` gives a module's name with its layer's number raised by some amount.
    """
    inner: dict[int, list[Allocation]] = {layer: [] for layer in _INNER}
    numbers: dict[Allocation, int] = {}
    events: list[tuple[int, _Key]] = []
    for event in trace.events:
        released = event in numbers
        if not released:
            own = inner.get(event.layer, [])
            numbers[event] = len(own)
            own.append(event)
        events.append((event.layer, (numbers[event], released)))
    described = {
        tuple(_describe(each, renamed(each.module, _MIDDLE - layer)) for each in inner[layer])
        for layer in _INNER
    }
    if len(described) > 1:
        raise NotRepeating
    stretches, repeated_from = _stretches(events)
    for event in numbers:
        if event.layer not in inner:
            event.module = renamed(event.module, extra if event.layer else 0)
    layers = [[], inner[1], inner[2]]
    layers += [[_copy(a, renamed(a.module, n)) for a in inner[2]] for n in range(1, extra + 2)]

    def single(index: int) -> Allocation:
        layer, key = events[index]
        if layer not in inner:
            return trace.events[index]
        return layers[layer + extra if layer > repeated_from[key] else layer][key[0]]

    whole: list[Allocation] = []
    done = 0
    for start, end, step in stretches:
        whole += map(single, range(done, start))
        pattern = [(layer, key[0]) for layer, key in events[start:end]]
        for shift in range(extra + 1)[::step]:
            whole += [layers[layer + shift][number] for layer, number in pattern]
        done = end
    whole += map(single, range(done, len(events)))

    def moved(index: int) -> int:
        before = stretches[: bisect_right(stretches, (index,))]
        if before and index < before[-1].end:
            raise NotRepeating
        return index + extra * sum(end - start for start, end, _ in before)

    return Trace(whole, moved(trace.last_step)), moved


def _stretches(events: list[tuple[int, _Key]]) -> tuple[list[_Stretch], dict[_Key, int]]:
    """Return the stretches to repeat, and for each key the layer that has it in one of them."""
    places = {event: index for index, event in enumerate(events) if event[0] in _INNER}
    if any((layer, key) not in places for _, key in places for layer in _INNER):
        raise NotRepeating
    stretches: list[_Stretch] = []
    repeated_from: dict[_Key, int] = {}
    for start, (layer, key) in enumerate(events):
        if layer != _MIDDLE or key in repeated_from:
            continue
        step = 1 if places[_MIDDLE + 1, key] > start else -1
        end = places[_MIDDLE + step, key]
        if end < start:
            raise NotRepeating
        for index, (layer, key) in enumerate(events[start:end], end):
            if layer not in _INNER or places.get((layer + step, key)) != index:
                raise NotRepeating
            if repeated_from.setdefault(key, layer) != layer:
                raise NotRepeating
        stretches.append(_Stretch(start, end, step))
    return stretches, repeated_from


def _describe(allocation: Allocation, module: str) -> tuple[object, ...]:
    a = allocation
    return a.size, a.kind, a.columns, a.stream, a.phase, a.category, module


def _copy(original: Allocation, module: str) -> Allocation:
    a = original
    made = Allocation(a.size, a.phase, a.category, module, a.kind, a.stream)
    made.columns = a.columns
    return made
