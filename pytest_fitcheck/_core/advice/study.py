"""A trace with the calls that made and used each allocation, and the variables that own them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..allocator.trace import EMPTY_CACHE, Allocation, Site, Trace


class Call(NamedTuple):
    """One operator that the program called, with the addresses of its tensors' storages."""

    name: str
    site: int
    used: tuple[int, ...]
    written: tuple[int, ...]
    fallback: str
    """Why the attention that it is part of took the math kernel, if it did."""
    node: int
    """The number of autograd's node, which a forward call shares with those of its gradient."""


class Owner(NamedTuple):
    """A variable of the user's, or an attribute of one, through which a tensor can be reached."""

    name: str
    is_list: bool
    keeps_graph: bool
    is_named_later: bool


@dataclass(eq=False)
class Step:
    """A call, with its allocations in the place of addresses."""

    name: str
    site: Site
    inputs: list[Allocation]
    outputs: list[Allocation]
    fallback: str
    node: int
    position: int
    """The index of the last event before it has ended."""


class Study:
    """One card's trace, joined with the calls. An allocation's label ends in its call's number."""

    def __init__(
        self,
        trace: Trace,
        calls: Sequence[Call],
        sites: Sequence[Site],
        owners: tuple[int, Mapping[int, Collection[Owner]]],
    ) -> None:
        self.trace = trace
        self.steps: list[Step] = []
        self.maker: dict[Allocation, Step] = {}
        self.users: dict[Allocation, list[Step]] = defaultdict(list)
        self.owners: dict[Allocation, Collection[Owner]] = {}
        """At about the peak."""
        self.born: dict[Allocation, int] = {}
        self.at_peak: set[Allocation] = set()
        self.peak = self._find_peak()
        made: dict[int, list[Allocation]] = defaultdict(list)
        for allocation in self.born:
            if digits := allocation.label.partition(" ")[2]:
                made[int(digits)].append(allocation)
        at: dict[int, Allocation] = {}
        position = 0
        for number, call in enumerate(calls):
            inputs = [at[address] for address in call.used if address in at]
            written = [at[address] for address in call.written if address in at]
            position = max([position, *(self.born[each] for each in made[number])])
            outputs = [*made[number], *written]
            site = sites[call.site]
            step = Step(call.name, site, inputs, outputs, call.fallback, call.node, position)
            self.steps.append(step)
            at |= {each.address: each for each in made[number]}
            self.maker |= dict.fromkeys(made[number], step)
            for allocation in inputs:
                self.users[allocation].append(step)
            if number == owners[0]:
                self.owners = {at[address]: o for address, o in owners[1].items() if address in at}
        self.backward = {step for step in self.steps if step.site.is_backward}
        self._index = {step: number for number, step in enumerate(self.steps)}

    def last_use(self, allocation: Allocation, ignored: Collection[Step] = ()) -> Step:
        """Return the last step that uses an allocation, or else the one that made it."""
        users = (step for step in reversed(self.users[allocation]) if step not in ignored)
        return next(users, self.maker[allocation])

    def alike(self, found: Collection[Allocation]) -> list[Allocation]:
        """Return all that has the site and the size of one of these, as in a loop's rounds."""
        kinds = {(self.maker[each].site, each.size) for each in found}
        return [each for each, step in self.maker.items() if (step.site, each.size) in kinds]

    def statement_end(self, allocation: Allocation, ignored: Collection[Step] = ()) -> int:
        """Return when an allocation would be freed if no graph kept it.

        That is its last use, but an argument that is made for a call lives until that returns.
        """
        maker, last = self.maker[allocation], self.last_use(allocation, ignored)
        lines = maker.site.lines
        if maker.site.in_graph or maker.site.module or maker.site.outside_modules < len(lines):
            return last.position
        rest = self.steps[self._index[last] :]
        within = itertools.takewhile(lambda step: step.site.lines[: len(lines)] == lines, rest)
        # The next round of a loop makes the argument again.
        once = itertools.takewhile(lambda step: step is last or step.site != maker.site, within)
        return max(
            (step.position for step in once if not step.site.is_backward), default=last.position
        )

    def changed(
        self, freed_at: Mapping[Allocation, int], removed: Collection[Allocation] = ()
    ) -> Trace:
        """Return the trace with some allocations freed by a position, and others never made."""
        frees: dict[int, list[Allocation]] = defaultdict(list)
        for allocation, position in freed_at.items():
            frees[max(position, self.born[allocation])].append(allocation)
        events, gone, live = [], set(removed), set[Allocation]()
        for position, event in enumerate(self.trace.events):
            if event not in gone:
                events.append(event)
                live ^= {event}
            early = [each for each in frees.get(position, ()) if each in live and each not in gone]
            events += early
            gone.update(early)
        return Trace(events)

    def _find_peak(self) -> int:
        level = highest = peak = 0
        freed: dict[Allocation, int] = {}
        for position, event in enumerate(self.trace.events):
            if event in self.born:
                level, freed[event] = level - event.size, position
            elif event.kind != EMPTY_CACHE:
                level, self.born[event] = level + event.size, position
                if level > highest:
                    highest, peak = level, position
        self.at_peak = {a for a, born in self.born.items() if born <= peak < freed.get(a, peak + 1)}
        return peak
