"""Choosing the passes through a step or a body, until their recordings give a result.

1. The first pass answers each read of a value that is not real with the generous guess.
2. If what other tests left in the process may have decided a pass, it is repeated in a new one.
3. After an overflow on a virtual card, a pass on a card that refuses nothing learns the need.
4. If a guess could have steered the program, all that is repeated with each that ``guesses.py``
   chooses.
5. If a body raised, ``failures.py`` chooses the passes that could avoid the error.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from ..._core.failure import Cause
from ..._core.protocol import Numbers, Pass, Request
from ..._core.recording import Ending, Recording
from ..._core.result import VIRTUAL, Outcome, Result
from .failures import cause_of, next_doubt
from .guesses import MAX_GUESSES, next_guess
from .one_pass import interpreted, may_be_due_to_others, refusals_that_count
from .verdict import combined

Seen = Mapping[Pass, Recording]


def settle(asked: Request, record: Callable[[Request], Recording]) -> Result:
    """Return the result of a dry run, calling ``record`` for each pass that the judge asks for."""
    seen: dict[Pass, Recording] = {}
    while isinstance(answer := judge(asked, seen), Request):
        seen[answer.how] = record(answer)
    return answer


def judge(asked: Request, seen: Seen) -> Result | Request:
    """Return the result that the recordings give, or else the request for one more."""
    runs: dict[Pass, Recording] = {}
    while (how := next_guess(runs, asked.subject.capacity)) and len(runs) < MAX_GUESSES:
        run = _with_whole_need(asked, seen, how)
        if isinstance(run, Pass):
            return replace(asked, how=run)
        runs[how] = run
    doubts: dict[Pass, Recording] = {}
    while (doubt := next_doubt(runs, doubts)) and len(doubts) < MAX_GUESSES:
        if doubt not in seen:
            return replace(asked, how=doubt)
        doubts[doubt] = interpreted(seen[doubt], asked.subject.capacity)
    result = combined(asked, runs, untried=how, cached=all(each.cached for each in seen.values()))
    if not asked.runs_body:
        return result
    if result.outcome is not Outcome.UNKNOWN:
        return dataclasses.replace(result, failure=None, cause=None)
    if cause := Cause.VALUES if doubt or how else cause_of(runs, doubts):
        is_lost = any(run.ending is Ending.LOST for run in runs.values())
        cause = (result.cause or cause) if is_lost or not runs[Pass()].failure else cause
        return dataclasses.replace(result, failure=None, cause=cause)
    first = runs[Pass()]
    return dataclasses.replace(
        result, outcome=Outcome.FAILS, message=f"in a dry run, {first.message}", cause=None
    )


def _alone(seen: Seen, how: Pass) -> Recording | Pass:
    """Return a pass's recording that no other test has changed, or else the pass that gives one."""
    if how in seen and may_be_due_to_others(seen[how]):
        how = replace(how, fresh=True)
    return seen.get(how, how)


def _with_whole_need(asked: Request, seen: Seen, how: Pass) -> Recording | Pass:
    """Return one guess's recording, with the whole need if it overflowed, or the missing pass."""
    recorded = _alone(seen, how)
    if isinstance(recorded, Pass):
        return recorded
    capped = interpreted(recorded, asked.subject.capacity)
    learns_need = asked.engine == VIRTUAL and asked.learns_need and not refusals_that_count(capped)
    if capped.ending is not Ending.OUT_OF_MEMORY:
        return capped
    if (found := capped.findings) and not (capped.guessed_at or found.answers or found.workspaces):
        capped = dataclasses.replace(capped, overflows_before_guessing=True)
    if not learns_need or how.numbers == Numbers.STRETCHED:
        return capped
    # The errors that a body caught have to happen again, or it would take another path.
    caught = max(capped.body.allocator_refusals - 1, 0) if capped.body else 0
    whole = _alone(seen, replace(how, lift_limit_after=caught))
    if isinstance(whole, Pass):
        return whole
    return _joined(recorded, capped, interpreted(whole, None))


def _joined(recorded: Recording, capped: Recording, whole: Recording) -> Recording:
    """Return the overflow of the ``capped`` pass, with the figures of the ``whole`` one."""
    if capped.memory is None or whole.memory is None:
        return capped
    overflow_bytes = capped.memory.required_bytes
    stays_below = whole.memory.required_bytes < overflow_bytes
    if stays_below and recorded.ending is Ending.RAISED:
        # A process was refused memory and got by, so the body's error had another cause.
        return dataclasses.replace(capped, ending=Ending.RAISED, memory=recorded.memory)
    memory = capped.memory
    if not (stays_below and whole.memory.at_least):
        need = max(whole.memory.required_bytes, overflow_bytes)
        memory = dataclasses.replace(whole.memory, required_bytes=need)
    findings = whole.findings
    if findings and capped.findings:  # what came after the overflow does not bear on the verdict
        until = capped.findings
        findings = dataclasses.replace(
            findings,
            failed=until.failed,
            overflowed=until.overflowed,
            answers=until.answers,
            refused=(),
        )
    message = capped.message if capped.body else whole.message
    return dataclasses.replace(
        whole,
        ending=Ending.OUT_OF_MEMORY,
        message=message,
        memory=memory,
        findings=findings,
        overflows_before_guessing=capped.overflows_before_guessing,
    )
