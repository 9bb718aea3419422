"""Answering the parent's questions about the tests that this child has collected."""

from __future__ import annotations

import dataclasses
import functools

import pytest
from msgspec.structs import replace

from .._control.checker import make_machine, make_prober
from .._control.prober import step_for
from .._core import protocol
from .._core.decision import Verdict
from .._core.errors import InvalidInput, Unsupported
from .._core.recording import BodyFacts, Ending, Recording
from .._core.result import VIRTUAL
from .._core.workload import Workload
from .._frontend.plugin.item_decision import ItemDecision, undecided_case
from .._frontend.plugin.marker import ParsedMarks, pass_to_arguments, read_marks, wide_fields
from .._frontend.plugin.settings import Settings
from .._frontend.plugin.state import DECISION, MACHINE
from .collecting import ImportRefusals
from .dry_run import BodyDryRun
from .kept_values import KeptValues
from .reads import Reads
from .runner import BodyRunner


class BodyAnswers:
    """Make it in the process in which the tests are to run."""

    def __init__(
        self,
        session: pytest.Session,
        settings: Settings,
        dry_run: BodyDryRun,
        runner: BodyRunner,
        reads: Reads,
        import_refusals: ImportRefusals,
    ) -> None:
        self._items = {item.nodeid: item for item in session.items}
        self._dry_run, self._runner, self._reads = dry_run, runner, reads
        self._import_refusals = import_refusals
        options = dataclasses.replace(settings.checker, cache_folder=None)  # the parent has it
        self._prober = make_prober(options)
        session.config.stash[MACHINE] = make_machine(options, self._prober)
        card, count = dry_run.device, dry_run.count
        self._cards = [dataclasses.replace(card, index=index) for index in range(count)]
        self._tests_run: set[str] = set()
        self._kept, self._has_asked = KeptValues(), False

    def answer(self, ask: protocol.Ask) -> protocol.Answer:
        """Record a pass through a test's body, or have a worker answer for its mark's step."""
        question, subject = ask.question, ask.question.subject
        assert isinstance(subject, protocol.CollectedTest)
        item = self._items[subject.nodeid]
        try:
            marks = read_marks(item) or ParsedMarks(Workload(), {})
            workload = marks.workload.replace(**subject.changes, body=True)
            if not (isinstance(question, protocol.Request) and question.runs_body):
                step = step_for(workload, subject.device, subject.capacity)
                return protocol.Answer(
                    self._prober.ask(replace(question, subject=step), ask.conditions).recording
                )
        except (InvalidInput, Unsupported) as error:
            ending = Ending.MISTAKEN if isinstance(error, InvalidInput) else Ending.REJECTED
            return protocol.Answer(Recording(ending=ending, message=str(error), transient=True))
        recording = self._record(item, marks, workload, subject.changes, question.how)
        if not question.keeps_fixtures:
            self._runner.tear_down_all()
        spent = self._dry_run.is_spent or self._runner.is_spent
        return protocol.Answer(
            recording, dict(self._reads.new(item, recording.findings)), spent=spent
        )

    def _record(
        self,
        item: pytest.Item,
        marks: ParsedMarks,
        workload: Workload,
        changes: dict[str, object],
        how: protocol.Pass,
    ) -> Recording:
        """Run the body once, with these settings in ``fit`` and in its arguments."""
        case = dataclasses.replace(undecided_case(Verdict.UNKNOWN, "", ""), effective=workload)
        cards = () if workload.device == "cpu" else self._cards[: workload.gpus or 1]
        fields = {name: getattr(workload, name) for name in changes}
        item.stash[DECISION] = ItemDecision(marks, [case], case, fields, cards)
        arguments = getattr(getattr(item, "callspec", None), "params", {})
        given = dict(arguments)
        pass_to_arguments(item, marks, workload, fields.keys() - wide_fields(item, marks))
        self._runner.prepare(item)
        try:
            run = functools.partial(self._runner.run, item, in_order=how.in_order)
            recording = self._dry_run.record(run, how)
        finally:
            arguments.update(given)
        self._tests_run.add(item.nodeid)
        facts = dataclasses.replace(
            recording.body or BodyFacts(),
            follows_others=len(self._tests_run) > 1,
            refused_on_import=self._import_refusals.of(item),
            refused_on_any_import=self._import_refusals.of_all,
        )
        if findings := recording.findings:
            takes_card = {"fit", "fit_hardware"} & {*getattr(item, "fixturenames", ())}
            used = (*findings.used, *self._reads.askers.facts_of(item))
            # What a pass leaves on the card bears on the next only if they run in order.
            asked = (*findings.asked, *(used if how.in_order else ()))
            asked += (*self._reads.askers.recalled(), *(["name"] if takes_card else ()))
            findings = dataclasses.replace(findings, asked=asked, used=used)
            self._has_asked |= bool(asked)
        if self._has_asked and self._kept.may_be_read_after(item):
            facts = dataclasses.replace(facts, may_have_left_values=True)
        return dataclasses.replace(recording, engine=VIRTUAL, body=facts, findings=findings)
