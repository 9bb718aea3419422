"""Deciding for one test in the child, with its own body as the dry run."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import pytest

from .._control.checker import make_checker
from .._core import body_protocol as protocol
from .._core.decision import Decision, Verdict
from .._core.device import Target
from .._core.errors import InvalidInput
from .._core.result import Outcome, Result
from .._core.units import format_size
from .._core.user_code.sources import Sources
from .._core.workload import Workload, changes
from .._frontend.plugin.item_decision import (
    ItemDecision,
    describe_case,
    permissions_of,
    recorded_need,
    undecided_case,
)
from .._frontend.plugin.marker import (
    ParsedMarks,
    pass_to_arguments,
    read_marks,
    variant,
    wide_fields,
)
from .._frontend.plugin.settings import Settings
from .._frontend.plugin.state import DECISION, MACHINE
from .collecting import ImportRefusals
from .dry_run import BodyDryRun, Ending, NeedsNewProcess, stopped
from .leftovers import Leftovers
from .runner import BodyRunner
from .stored import BodyCache


class BodyJudge:
    """Joins the heal loop, the cache and the passes through a body. ``send`` reaches the parent."""

    def __init__(
        self,
        session: pytest.Session,
        settings: Settings,
        target: Target,
        sources: Sources,
        import_refusals: ImportRefusals,
        send: Callable[[protocol.Running], None],
    ) -> None:
        config = session.config
        self._settings, self._target, self._send = settings, target, send
        self._import_refusals = import_refusals
        self._checker = make_checker(settings.checker)
        config.add_cleanup(self._checker.prober.close)
        config.stash[MACHINE] = self._checker.machine
        self._cache = BodyCache(config, settings, target, sources)
        card = dataclasses.replace(target.device, total_bytes=target.capacity_bytes, uuid=None)
        self._cards = [dataclasses.replace(card, index=index) for index in range(target.count)]
        self._dry_run = BodyDryRun(card, target.count)
        leftovers = Leftovers(config, sandboxed=not settings.allowed.everything)
        self._runner = BodyRunner(session, self._dry_run.cards, leftovers)
        config.pluginmanager.register(self._runner)
        self._leaked_bytes = 0
        self._first_run: pytest.Item | None = None

    def judge(
        self, item: pytest.Item, request: protocol.Judge
    ) -> protocol.Judged | protocol.Restart:
        """Return the verdict on a test, healed if that is needed and allowed."""
        target, machine, self._leaked_bytes = self._target, self._checker.machine, 0
        marks = ParsedMarks(Workload(), {})
        try:
            marks = read_marks(item) or marks
            case = self._decide(item, marks, marks.workload.replace(**request.changes, body=True))
        except InvalidInput as error:
            case = undecided_case(Verdict.INVALID, str(error), target.label)
        except NeedsNewProcess:
            return protocol.Restart()
        if request.runs_next:
            self._runner.tear_down_all()
        record = describe_case(case, marks, machine.kind_of(target.device))
        if self._leaked_bytes:
            record["notes"].append(f"the test leaves {format_size(self._leaked_bytes)} on the card")
        spent = self._dry_run.is_spent or self._runner.is_spent
        return protocol.Judged(dict(record), variant(item, marks), self._leaked_bytes, spent)

    def _decide(self, item: pytest.Item, marks: ParsedMarks, workload: Workload) -> Decision:
        return self._checker.decide(
            workload,
            self._target,
            permissions_of(item, marks, self._settings.heal),
            recorded=recorded_need(item, self._settings, self._checker.machine, self._target),
            body=functools.partial(self._result, item, marks),
        )

    def _result(self, item: pytest.Item, marks: ParsedMarks, workload: Workload) -> Result:
        """Return what the body takes with these settings, from the cache or from running it."""
        if refusals := self._import_refusals.of(item):
            return stopped(refusals, "that was while the test was imported")
        if result := self._cache.get(item, workload):
            return result
        fields = changes(marks.workload.replace(body=True), workload)
        case = dataclasses.replace(undecided_case(Verdict.UNKNOWN, "", ""), effective=workload)
        cards = () if workload.device == "cpu" else self._cards[: workload.gpus or 1]
        item.stash[DECISION] = ItemDecision(marks, [case], case, fields, cards)
        arguments = getattr(getattr(item, "callspec", None), "params", {})
        given = dict(arguments)
        pass_to_arguments(item, marks, workload, fields.keys() - wide_fields(item, marks))

        def execute() -> Ending:
            self._send(protocol.Running())
            ending = self._runner.run(item)
            self._dry_run.is_spent |= self._runner.is_spent
            return ending

        self._first_run = self._first_run or item
        try:
            result = self._dry_run.result(execute, is_first=item is self._first_run)
        finally:
            arguments.update(given)
        self._leaked_bytes = max(self._leaked_bytes, self._dry_run.leaked_bytes)
        if result.outcome is Outcome.UNSUPPORTED and self._import_refusals.of_all:
            return stopped(self._import_refusals.of_all, result.message)  # files share helpers
        if not self._dry_run.is_spent:
            self._cache.put(item, workload, result)
        return result
