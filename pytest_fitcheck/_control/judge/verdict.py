"""The result that the passes for one or both guesses give together, and its words."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from ..._core.allocator.trace import CATEGORIES
from ..._core.findings import CONTEXT_NOTE, describe_refusals, listed_lines
from ..._core.protocol import Request
from ..._core.recording import END_OF_GENERATION, Ending, Recording
from ..._core.result import Found, Memory, Outcome, Result, origin, source_of
from ..._core.units import format_size
from .one_pass import is_conclusive, refusals_that_count

_OUTCOMES = {
    Ending.COMPLETED: Outcome.OK,
    Ending.OUT_OF_MEMORY: Outcome.OOM,
    Ending.SKIPPED: Outcome.UNSUPPORTED,
    Ending.REJECTED: Outcome.UNSUPPORTED,
    Ending.MISTAKEN: Outcome.INVALID,
    Ending.RAISED: Outcome.UNKNOWN,
    Ending.DEFERRED: Outcome.UNKNOWN,
    Ending.LOST: Outcome.UNKNOWN,
}
# A card could end in these ways. After any other, the guess may have been one that cannot occur.
_POSSIBLE = (Ending.COMPLETED, Ending.OUT_OF_MEMORY, Ending.SKIPPED)
_SHARED_FIELDS = tuple(field.name for field in dataclasses.fields(Found))
_LEAST_NAMED_SHARE = 0.02  # of the peak


def result_of(recording: Recording) -> Result:
    """Return what one recording means where no guess is in play, as for a model's profile."""
    found = {name: getattr(recording, name) for name in _SHARED_FIELDS}
    found["transient"] |= not is_conclusive(recording)
    return Result(
        outcome=_OUTCOMES[recording.ending],
        source=source_of(recording.engine),
        deferred=recording.ending is Ending.DEFERRED,
        **found,
    )


def combined(asked: Request, runs: Sequence[Recording], *, cached: bool) -> Result:
    """Return the result of the costlier guess, unless the guesses disagree on whether it fits."""
    result = _without_answer(runs) or _of_costlier(asked, runs)
    leaked = max((run.body.leaked_bytes for run in runs if run.body), default=0)
    notes = result.notes
    if leaked:
        notes = (*notes, f"the test leaves {format_size(leaked)} on the card")
    return dataclasses.replace(result, notes=notes, leaked_bytes=leaked, cached=cached)


def _without_answer(runs: Sequence[Recording]) -> Result | None:
    """Return ``unknown`` if any pass was cut short by the dry run's own conditions."""
    for run in runs:
        if run.ending in (Ending.LOST, Ending.DEFERRED):
            return result_of(run)
        if refusals := refusals_that_count(run):
            message = "; ".join(filter(None, [describe_refusals(refusals), _ending_words(run)]))
            unknown = dataclasses.replace(run, ending=Ending.RAISED, memory=None, notes=())
            return dataclasses.replace(result_of(unknown), message=message)
    return None


def _of_costlier(asked: Request, runs: Sequence[Recording]) -> Result:
    run = max([each for each in runs if each.ending in _POSSIBLE] or runs[:1], key=_cost)
    result = dataclasses.replace(result_of(run), message=_ending_words(run))
    if run.memory is None:
        if any((each.ending, each.message) != (run.ending, run.message) for each in runs):
            return dataclasses.replace(result, outcome=Outcome.UNKNOWN)  # a guess may be to blame
        return result
    places = tuple(dict.fromkeys(place for each in runs for place in each.guessed_at))
    result = dataclasses.replace(result, notes=(*run.notes, *_notes(run, places)))
    if run.ending is Ending.SKIPPED:
        return dataclasses.replace(result, memory=None)
    if run.ending is not Ending.OUT_OF_MEMORY:
        return result
    if not _overflows_anyway(runs, asked.subject.capacity):
        need, source = format_size(run.memory.required_bytes), origin(result.source, run.engine)
        message = (
            f"whether it fits depends on tensor values at {listed_lines(places)}; "
            f"with some it needs {need} ({source})"
        )
        return dataclasses.replace(result, outcome=Outcome.UNKNOWN, message=message, undecided=True)
    if run.body and run.findings:
        where = next(iter(run.findings.failed), _at_the_peak(run.memory))
        return dataclasses.replace(result, message=where)
    return result


def _cost(run: Recording) -> tuple[bool, int]:
    return run.ending is Ending.OUT_OF_MEMORY, run.memory.required_bytes if run.memory else 0


def _overflows_anyway(runs: Sequence[Recording], capacity: int | None) -> bool:
    """Return whether the overflow came before any guess, or with each guess that can occur."""
    if capacity is not None and runs[0].certain_bytes > capacity:
        return True
    return all(run.ending is Ending.OUT_OF_MEMORY or run.refuses_values for run in runs)


def _ending_words(run: Recording) -> str:
    if run.ending is Ending.SKIPPED:
        return f"the test skips itself: {run.message}"
    return run.message


def _notes(run: Recording, places: Sequence[str]) -> list[str]:
    """Return the assumptions behind a pass's figures."""
    notes = run.findings.notes() if run.findings else []
    if END_OF_GENERATION in places:
        notes.append("where generation stops is not known, so it ran to its limit of tokens")
    if lines := listed_lines([place for place in places if place != END_OF_GENERATION]):
        notes.append(
            f"tensor values were assumed at {lines}; the figures are for the costlier guess"
        )
    if run.findings and run.findings.aside:
        notes.append(f"the test went on, though {describe_refusals(run.findings.aside)}")
    if run.findings and run.memory and run.memory.required_bytes:
        notes.append(CONTEXT_NOTE)
    return notes


def _at_the_peak(memory: Memory) -> str:
    if not memory.peak_module:
        return ""
    sizes = {name: memory.breakdown.get(name, 0) for name in CATEGORIES}
    parts = [
        f"{format_size(size)} of {name.replace('_', ' ')}"
        for name, size in sorted(sizes.items(), key=lambda item: -item[1])
        if size > sum(sizes.values()) * _LEAST_NAMED_SHARE
    ]
    return f"the peak is at {memory.peak_module}" + (f", with {', '.join(parts)}" if parts else "")
