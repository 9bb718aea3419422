"""Getting the results for a collected test from the child pytest that has it."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from .._core import protocol
from .._core.device import Target
from .._core.errors import Undecidable
from .._core.protocol import Answer, Conditions, Question
from .._core.recording import Recording
from .._core.result import VIRTUAL, Result
from .._core.user_code.dependencies import Dependencies
from .._core.workload import Workload, changes
from .cache import Cache
from .launch.body_child import BodyChild
from .prober import Prober, Progress, plain_device


class BodyProber(Prober):
    """Asks one child about the selected test, through the same cache and judge as a mark."""

    def __init__(self, child: BodyChild, cache: Cache, progress: Progress) -> None:
        super().__init__(cache, timeout=child.timeout, progress=progress)
        self.leaked_bytes = 0
        """The most that a pass through the selected test has left on the cards."""
        self.results: list[tuple[Workload, Result]] = []
        """Of each dry run of the selected test."""
        self._child = child
        self._nodeid, self._marked = "", Workload()

    def select(self, nodeid: str, marked: Workload) -> None:
        """Make the next questions be about this test, whose marks give ``marked``."""
        self._nodeid, self._marked, self.leaked_bytes = nodeid, marked, 0
        self.results = []

    def run_body(self, workload: Workload, *, keeps_fixtures: bool = True) -> Result:
        """Dry-run the test's own body with these settings."""
        target = self._child.target
        subject = self._subject(workload, target)
        request = protocol.Request(subject, VIRTUAL, runs_body=True, keeps_fixtures=keeps_fixtures)
        result = self._judged(request, workload, target)
        self.leaked_bytes = max(self.leaked_bytes, result.leaked_bytes)
        self.results.append((workload, result))
        return result

    def run_in_order(self, workload: Workload, tick: Callable[[], None]) -> Recording:
        """Make one pass on cards that still hold what the passes before it left. None is stored."""
        target = self._child.target
        how = protocol.Pass(in_order=True)
        request = protocol.Request(self._subject(workload, target), VIRTUAL, how, runs_body=True)
        return self.ask(request, Conditions(target.device), tick).recording

    def ask(
        self, question: Question, conditions: Conditions, tick: Callable[[], None] = lambda: None
    ) -> Answer:
        try:
            return self._child.ask(question, conditions, tick)
        except Undecidable as error:
            return Answer(protocol.lost(question, str(error)))

    def _subject(self, workload: Workload, target: Target) -> protocol.CollectedTest:
        changed = changes(self._marked, workload)
        changed.pop("body", None)
        device = plain_device(target.device)
        return protocol.CollectedTest(device, target.capacity_bytes, self._nodeid, changed)

    def _scope(self, question: Question) -> str | None:
        return self._child.identity

    def _states(self, names: Iterable[str]) -> Dependencies:
        return self._child.states(list(names))

    def _as_seen_next(self, answer: Answer) -> Dependencies:
        return answer.dependencies

    def _name(self, workload: Workload) -> str:
        return self._nodeid
