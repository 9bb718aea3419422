"""Working through a plan's cards with as many children as the cores and the RAM allow."""

from __future__ import annotations

import collections
import dataclasses
import functools
import re
import threading
import time
from dataclasses import dataclass, field

import msgspec
import pytest

from ..._control.body_prober import BodyProber
from ..._control.cache import Cache
from ..._control.launch.body_child import BodyChild
from ..._control.scheduling.body_queue import BodyQueue
from ..._core.decision import Verdict
from ..._core.device import Target
from ..._core.errors import Undecidable
from ..._core.failure import Cause
from ..._core.hardware import host
from ..._core.hardware.machine import Machine
from ..._core.protocol import Collected
from ..._core.units import GIB
from .body_cases import BodyCases, Judged
from .marked_bodies import body_cache_of, invocation_of
from .settings import Settings
from .threads import POLL_SECONDS, Threads

_FORK_SECONDS = 1.0  # with what a file's first test imports and starts
_LEAST_SECONDS, _LEAST_SAMPLE = 0.05, 10  # for a guess at how long tests take
_CHILD_BYTES = 3 * GIB  # the libraries, and the host tensors that a test may keep
_DURATIONS = "durations"
# Two children may have wanted the same port, or the same RAM.
_CLASH = re.compile(r"already in use|EADDRINUSE|refused .*(127\.0\.0\.1|localhost|::1)|\bRAM\b")


@dataclass(eq=False)
class CardPlan:
    """One target's tests: those that still wait for a child, and the verdicts so far."""

    target: Target
    collected: Collected | None = None
    queue: BodyQueue | None = None
    judged: dict[str, Judged] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)


class BodyPlanner:
    """``children`` is the most dry runs that may go on at once, or 0 for as many as can."""

    def __init__(
        self,
        config: pytest.Config,
        settings: Settings,
        machine: Machine,
        threads: Threads,
        children: int,
    ) -> None:
        targets = [machine.named_target(name) for name in settings.targets if name != "cpu"]
        self._cards = [CardPlan(target) for target in targets]
        no_card = dataclasses.replace(targets[0], label="cpu", count=1)
        self._no_card = [CardPlan(no_card)] if "cpu" in settings.targets else []
        by_label = {card.target.label: card for card in (*self._cards, *self._no_card)}
        self.cards = [by_label[machine.named_target(name).label] for name in settings.targets]
        self._threads = threads
        invocation = invocation_of(config, settings)
        bodies = body_cache_of(config, settings, invocation)
        self._cache = Cache(settings.checker.cache_folder)
        stored = self._cache.get(_DURATIONS)
        self._durations = msgspec.convert(stored[0], dict[str, float]) if stored else {}
        self._spent: dict[tuple[str, str], float] = collections.defaultdict(float)
        self._is_in_group: dict[str, bool] = {}
        self._is_chosen = bool(children)
        most = children or max(min(host.cpu_cores() or 1, host.ram()[1] // _CHILD_BYTES), 1)
        self._workers: list[BodyCases] = []
        for child in (BodyChild(invocation) for _ in range(most)):
            prober = BodyProber(child, bodies, lambda *_: self._threads.tick(), targets)
            self._workers.append(BodyCases(settings, machine, child, prober))

    def judge_all(self) -> None:
        """Fill in every card's verdicts."""
        try:
            for cards in (self._cards, self._no_card):
                calls = [functools.partial(self._serve, each, cards) for each in self._workers]
                self._threads.run(calls, len(calls))
            self._threads.run([self._finish], 1)
        finally:
            for worker in self._workers:
                worker.child.close(at_once=self._threads.stopping.is_set())
        for (_, file), seconds in sorted(self._spent.items(), key=lambda each: each[1]):
            self._durations[file] = seconds
        if self._spent:
            self._cache.put(_DURATIONS, self._durations, {})
            self._cache.prune()

    def _serve(self, worker: BodyCases, cards: list[CardPlan]) -> None:
        """Have one child dry-run each card's tests until none is left."""
        first = self._workers[0].child
        for card in cards:
            while worker.child is not first and not self._is_wanted(card):
                is_stopping = self._threads.stopping.wait(POLL_SECONDS / 2)
                if is_stopping or (card.queue and card.queue.is_empty()):
                    break
            collected, queue = self._collected(worker, card)
            while True:
                self._threads.tick()
                cost = _FORK_SECONDS if worker.child.is_started else first.start_seconds
                if (nodeid := queue.take(worker, max(cost, _FORK_SECONDS))) is None:
                    break
                done = f"{len(card.judged)} of {len(collected.locations)} tests"
                self._threads.status = f"{done} dry-run on {card.target.label}, now {nodeid}"
                started = time.monotonic()
                if card in self._no_card:
                    on_cards = [
                        each.judged[nodeid] for each in self._cards if nodeid in each.judged
                    ]
                    judged = worker.decide_without_card(card.target, collected, nodeid, on_cards)
                else:
                    judged = worker.decide(card.target, collected, nodeid)
                card.judged[nodeid] = judged
                if judged.why_run:
                    file = nodeid.partition("::")[0]
                    self._spent[card.target.label, file] += time.monotonic() - started

    def _is_wanted(self, card: CardPlan) -> bool:
        """Return whether the tests that are left take long enough to pay for a child's start."""
        if self._is_chosen or sum(bool(each.child.start_seconds) for each in self._workers) > 1:
            return True
        seconds = self._workers[0].child.start_seconds
        if not (seconds and card.collected):
            return False
        done = sum(len(each.judged) for each in self.cards)
        left = len(card.collected.locations) * len(self.cards) - done
        each_takes = sum(list(self._spent.values())) / max(done, _LEAST_SAMPLE)
        return left * max(each_takes, _LEAST_SECONDS) > seconds

    def _collected(self, worker: BodyCases, card: CardPlan) -> tuple[Collected, BodyQueue]:
        """Return a card's tests. Children that have to collect them do so at the same time."""
        self._threads.tick()
        if card.collected is None:
            self._threads.status = f"collecting on the virtual {card.target.label}"
        try:
            collected = card.collected or worker.prober.collected(card.target, self._threads.tick)
        except Undecidable as error:
            collected = Collected()
            if card not in self._no_card:  # there, a conftest.py may need a card
                where = f"pytest could not collect on the virtual {card.target.label}"
                raise pytest.UsageError(f"--fitcheck-body: {where}: {error}") from None
        with card.lock:
            card.collected = card.collected or self._in_this_group(collected)
            card.queue = card.queue or BodyQueue(card.collected.locations, self._durations)
            return card.collected, card.queue

    def _in_this_group(self, collected: Collected) -> Collected:
        """Leave out pytest-split's other groups. The first card that has a test decides for it."""
        others = set(collected.in_other_groups)
        for nodeid in collected.locations:
            self._is_in_group.setdefault(nodeid, nodeid not in others)
        kept = {k: v for k, v in collected.locations.items() if self._is_in_group[k]}
        return msgspec.structs.replace(collected, locations=kept)

    def _finish(self) -> None:
        """With one child, judge again the tests that other children or earlier tests bear on."""
        started = [each for each in self._workers if each.child.is_started]
        worker, *others = started or self._workers[:1]
        for other in others:
            other.child.close()
        for card in reversed(self._cards):  # the child is on the last
            assert card.collected is not None
            self._threads.status = f"judging tests on {card.target.label} after those before them"
            for nodeid, judged in list(card.judged.items()):
                record = judged.record
                may_clash = record["cause"] == Cause.PROCESS or _CLASH.search(record["reason"])
                if others and judged.why_run and record["verdict"] != Verdict.FITS and may_clash:
                    again = worker.decide(card.target, card.collected, nodeid, reuses=False)
                    card.judged[nodeid] = again._replace(why_run=judged.why_run)
            card.judged |= worker.decide_in_order(card.target, card.collected, card.judged)
