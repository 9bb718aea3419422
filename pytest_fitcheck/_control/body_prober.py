"""Getting the results for a collected test: from the cache, or from a child pytest."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from .._core import protocol
from .._core.device import Target
from .._core.errors import Undecidable
from .._core.protocol import Answer, Collected, Conditions, Question, Request
from .._core.recording import Recording
from .._core.result import VIRTUAL, Result
from .._core.workload import Workload, changes
from .body_cache import BodyCache
from .cache import Cache
from .launch.body_child import BodyChild
from .prober import Prober, Progress, plain_device
from .renewal import Renewal


class NotStored(Exception):
    """A pass was wanted from the cache alone, and is not there."""


class BodyProber(Prober):
    """Asks one child about the selected test, through the same judge as a mark.

    ``targets`` are those of a plan, in the order in which it takes them.
    """

    def __init__(
        self, child: BodyChild, cache: BodyCache, progress: Progress, targets: Sequence[Target] = ()
    ) -> None:
        super().__init__(Cache(None), timeout=child.timeout, progress=progress)
        self.leaked_bytes = 0
        """The most that a pass through the selected test has left on the cards."""
        self.results: list[tuple[Workload, Result]] = []
        """Of each dry run of the selected test."""
        self.why_run = ""
        """Why its first pass that ran was not in the cache."""
        self._child, self._bodies = child, cache
        self._nodeid, self._marked, self._reuses = "", Workload(), True
        self._renewal = Renewal(targets)
        self._collections: dict[str, Collected] = {}
        self._shared, self._link = "", ""
        """The dependencies of the child as it had collected, and of its process for tests."""

    def collected(self, target: Target, tick: Callable[[], None]) -> Collected:
        """Return the tests as collected on a target. Raise ``Undecidable`` if that fails."""
        if target.label not in self._collections:
            found = self._bodies.collection(self._collection_key, target)
            self._collections[target.label] = found or self._collect(target, tick)
        return self._collections[target.label]

    def select(self, nodeid: str, marked: Workload, *, reuses: bool = True) -> None:
        """Make the next questions be about this test, whose marks give ``marked``."""
        self._nodeid, self._marked, self._reuses = nodeid, marked, reuses
        self.results, self.leaked_bytes, self.why_run = [], 0, ""

    def run_body(
        self, workload: Workload, target: Target, *, keeps_fixtures: bool = True
    ) -> Result:
        """Dry-run the test's own body with these settings."""
        subject = self._subject(workload, target)
        request = Request(subject, VIRTUAL, runs_body=True, keeps_fixtures=keeps_fixtures)
        result = self._judged(request, workload, target)
        if not result.failure:  # its traceback may still hold its variables
            self.leaked_bytes = max(self.leaked_bytes, result.leaked_bytes)
        self.results.append((workload, result))
        return result

    def run_in_order(
        self, workload: Workload, target: Target, before: str, *, only_stored: bool
    ) -> Recording:
        """Make one pass in a process that still has what the passes ``before`` it left."""
        how = protocol.Pass(in_order=True)
        request = Request(self._subject(workload, target), VIRTUAL, how, runs_body=True)
        key = self._key(request, target, before)
        if not only_stored:
            return self._record(key, request, target)
        if isinstance(found := self._bodies.recording(key, target, has_limit=True), str):
            raise NotStored
        return found

    @property
    def _collection_key(self) -> str:
        return self._bodies.key("collection", self._child.invocation.selection)

    def _collect(self, target: Target, tick: Callable[[], None]) -> Collected:
        """Have the child collect, unless it has done so for a card that can stand for this one."""
        if collected := self._child.start(target, tick):
            is_lasting = self._child.invocation.selection is not None
            self._bodies.put_collection(self._collection_key, collected, target, is_lasting)
            self._shared = self._bodies.link("", collected.shared, target)
        return self._child.collected

    def _recording(
        self,
        question: Question,
        workload: Workload,
        target: Target,
        take_device: Callable[[], Conditions] | None = None,
    ) -> Recording:
        if not (isinstance(question, Request) and question.runs_body):
            return self._answer(question, target).recording
        key, has_limit = self._key(question, target), question.how.lift_limit_after != 0
        found = self._bodies.recording(key, target, has_limit=has_limit) if self._reuses else ""
        if isinstance(found, str) and found and question.how.lift_limit_after is None:
            # A pass that learnt the whole need on a smaller card is the same where that fits.
            lifted = replace(question, how=replace(question.how, lift_limit_after=0))
            whole = self._bodies.recording(self._key(lifted, target), target, has_limit=True)
            found = whole if isinstance(whole, Recording) else found
        if isinstance(found, Recording):
            return found
        if not self.why_run and self._child.collected.can_fork and self._renewal.take():
            self._child.end_tests()
        self.why_run = self.why_run or found
        return self._record(key, question, target)

    def _key(self, request: Request, target: Target, *more: str) -> str:
        """Return a key without the card, so that a pass may serve others."""
        assert isinstance(request.subject, protocol.CollectedTest)
        scope = self.collected(target, lambda: None).scope
        return self._bodies.key(
            scope, request.subject.nodeid, request.subject.changes, request.how, *more
        )

    def _record(self, key: str, request: Request, target: Target) -> Recording:
        recording = self._answer(request, target).recording
        self._bodies.put_recording(key, self._link, recording, target)
        return recording

    def _answer(self, question: Question, target: Target) -> Answer:
        started = time.monotonic()

        def tick() -> None:
            what = f"dry run of {self._nodeid} on {target.label} (virtual GPU)"
            self._progress(what, time.monotonic() - started)

        try:
            self._child.make_way_for(question, target)
            self._collect(target, tick)
            if self._child.begin(target, tick):
                self._link = self._shared
                self._renewal.process_starts()
            asked_at = time.monotonic()
            answer = self._child.ask(question, tick)
        except Undecidable as error:
            return Answer(protocol.lost(question, str(error)))
        finally:
            self._progress(None, 0)
        self._renewal.pass_ends(target, answer.recording, time.monotonic() - asked_at)
        self._link = self._bodies.link(self._link, answer.dependencies, target)
        return answer

    def _subject(self, workload: Workload, target: Target) -> protocol.CollectedTest:
        changed = changes(self._marked, workload)
        changed.pop("body", None)
        device = plain_device(target.device)
        return protocol.CollectedTest(device, target.capacity_bytes, self._nodeid, changed)
