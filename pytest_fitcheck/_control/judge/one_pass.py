"""What one recording shows by itself: whether it overflowed, and whether it can be trusted."""

from __future__ import annotations

import dataclasses
import re

from ..._core.failure import CURES, Cause
from ..._core.findings import Findings, Refusal, listed
from ..._core.recording import BodyFacts, Ending, Recording, Shortage
from ..._core.result import Memory, source_of
from ..._core.units import GIB, MIB, format_size

_IDLE = 64 * MIB  # what a display server or a monitor holds on an otherwise idle card
_CONTEXT_GROWTH = GIB  # a context grows as kernels load (stas00/ml-engineering, debug/pytorch.md)
_ERRORS = (Ending.RAISED, Ending.OUT_OF_MEMORY)


def interpreted(recording: Recording, capacity: int | None) -> Recording:
    """Return the recording with ``OUT_OF_MEMORY`` as its ending exactly if that is evidence."""
    if recording.body:
        return _of_body(recording, recording.body, capacity)
    return _of_step(recording, capacity)


def may_be_due_to_others(recording: Recording) -> bool:
    """Return whether what earlier tests left in the process may have decided how a body ended."""
    body, findings = recording.body, recording.findings or Findings()
    if not body or not body.follows_others:
        return False
    if body.needs_untouched_process or not why_no_failure(interpreted(recording, None)):
        return True
    # A fixture or a cache may hold what an earlier test concluded from a refusal.
    if body.follows_refusal and not findings.refused:
        return True
    if _body_overflows(recording):
        return body.inherited_bytes > 0
    return body.missed_leftovers and recording.ending is not Ending.COMPLETED


def why_no_failure(run: Recording) -> Cause | None:
    """Return why an interpreted pass does not show by itself that a card would raise an error."""
    body, findings = run.body, run.findings
    if run.ending is not Ending.RAISED or not body or not findings:
        return Cause.VALUES
    if refusals_that_count(run):
        return Cause.SANDBOX
    kinds = [each.partition(" ")[0] for each in findings.errors]
    if kinds[:1] == ["devices"]:  # a launcher such as torchrun then raises an error of its own
        kinds = [kind for kind in kinds if kind != Cause.PROCESS]
    if lacked := [Cause(kind) for kind in kinds if kind in CURES]:
        return lacked[0]
    is_explained = run.cause is Cause.PROCESS and kinds
    if run.cause and not is_explained:
        return run.cause
    if findings.lacking or _is_stuck(findings) or body.allocator_refusals or findings.full:
        return Cause.GAP
    on_devices = body.raised_on_devices or kinds[:1] == ["devices"]
    if not run.failure or (body.raised_after_uncertain and not on_devices):
        return Cause.VALUES if kinds or not body.failed_process else Cause.PROCESS
    if findings.unavailable and not on_devices:
        return Cause.DOWNLOAD
    return Cause.PROCESS if body.failed_process and not (kinds or on_devices) else None


def _is_stuck(findings: Findings) -> bool:
    """Return whether a rank waited in vain, and not just for one that an error had ended.

    A launcher ends the other ranks too, so it is chance whether they notice that first.
    """
    failed = {each.split()[1] for each in findings.failed}
    waits = (re.search(r"for rank (\d+) .* has ended", each) for each in findings.stuck)
    return not all(wait and wait[1] in failed for wait in waits)


def refusals_that_count(run: Recording) -> tuple[Refusal, ...]:
    """Return the sandbox's refusals that may have changed how an interpreted pass ended."""
    if not run.body or not run.findings:
        return ()
    if refusals := run.body.refused_on_import or run.findings.refused:
        return refusals
    if run.ending is Ending.SKIPPED:  # files share the helpers that they skip by
        return run.findings.aside or run.body.refused_on_any_import
    return run.findings.aside if run.ending is Ending.RAISED else ()


def _of_step(recording: Recording, capacity: int | None) -> Recording:
    memory, findings = recording.memory, recording.findings
    if findings and findings.lacking and recording.ending is not Ending.COMPLETED:
        message = f"the virtual GPU lacks {listed(findings.lacking)}"
        return dataclasses.replace(recording, ending=Ending.RAISED, message=message, memory=None)
    if recording.shortage:
        if doubt := _why_inconclusive(recording.shortage):
            return dataclasses.replace(recording, ending=Ending.RAISED, message=doubt)
        source, engine = source_of(recording.engine), recording.engine
        more = Memory(
            source=source, engine=engine, required_bytes=(capacity or 0) + 1, at_least=True
        )
        return dataclasses.replace(recording, memory=more)
    if memory and capacity is not None and memory.required_bytes > capacity:
        return dataclasses.replace(recording, ending=Ending.OUT_OF_MEMORY)  # meta refuses nothing
    return recording


def is_conclusive(recording: Recording) -> bool:
    """Return false for an overflow that others' use of the device may have caused."""
    return not (recording.shortage and _why_inconclusive(recording.shortage))


def _why_inconclusive(shortage: Shortage) -> str | None:
    """Return why a refused allocation does not prove the workload too big, or ``None``."""
    limit, free, free_ram = shortage.limit, shortage.free, format_size(shortage.free_ram)
    over_the_limit = limit is not None and shortage.reserved + shortage.asked > limit
    if shortage.on_host:
        short = f"only {free_ram} of RAM is free just now, and the dry run needs more"
        return None if over_the_limit else short
    shared = "it ran out of memory on a card that other processes were using"
    if free is None or limit is None:
        return shared
    if over_the_limit:
        return None  # it would not have fitted on an empty card
    if shortage.free_ram is not None:
        return f"the card shares the system's RAM, of which only {free_ram} is free just now"
    outside = shortage.total - free - shortage.reserved
    if limit + outside <= shortage.total:
        return None  # the card had room for all that the cap allows
    # Memory that this run cannot account for belongs to a process that started since.
    foreign = max(shortage.foreign, outside - shortage.contexts - _CONTEXT_GROWTH)
    return shared if foreign > _IDLE and shortage.asked <= free + foreign else None


def _body_overflows(recording: Recording) -> bool:
    """Return whether a card refused an allocation, and the body or one of its processes failed."""
    body, findings = recording.body, recording.findings
    if not body or not findings or not findings.full:
        return False
    if recording.ending is Ending.OUT_OF_MEMORY or findings.overflowed:
        return True
    return body.started_processes and _error_of(recording, body, findings) is not None


def _error_of(recording: Recording, body: BodyFacts, findings: Findings) -> str | None:
    """Return why a body failed, if it did. A passed-over assertion may hide a process's failure."""
    error = recording.message if recording.ending in _ERRORS else None
    if not error and body.failed_assertions and body.failed_process:
        error = f"{body.failed_process}, and {body.failed_assertions[0]} asserts otherwise"
    if not error and body.failed_assertions and body.overflowed_in_thread:
        error = f"a thread caught an overflow, and {body.failed_assertions[0]} may assert otherwise"
    causes = (*findings.failed, *findings.stuck)
    if error and not causes:
        causes = tuple(each.partition(" ")[2] for each in findings.errors)
    if causes and (error or body.failed_assertions):
        return "; ".join(filter(None, (causes[0], error)))
    return error


def _of_body(recording: Recording, body: BodyFacts, capacity: int | None) -> Recording:
    memory, findings = recording.memory, recording.findings
    if memory is None or findings is None:  # it was not run
        return recording
    error, notes = _error_of(recording, body, findings), list(recording.notes)
    causes = (*findings.failed, *findings.stuck)
    if causes and not error and not findings.overflowed:
        notes.append(f"{causes[0]}, and the test went on")
    notes += _notes_on(body)
    if body.allocator_refusals and capacity is not None and not (error or findings.overflowed):
        notes.append("the test ran out of memory, and caught that itself")
    ending, need = Ending.RAISED if error else recording.ending, memory.required_bytes
    if _body_overflows(recording):
        ending, need = Ending.OUT_OF_MEMORY, max(need, (capacity or 0) + 1)
    elif capacity is not None:
        need = min(need, capacity)
    return dataclasses.replace(
        recording,
        ending=ending,
        message=error or recording.message,
        memory=dataclasses.replace(
            memory, required_bytes=need, at_least=bool(error or findings.overflowed)
        ),
        notes=tuple(notes),
    )


def _notes_on(body: BodyFacts) -> list[str]:
    notes = [
        f"the loop at {place} waits for a value that is not real, and was ended after {rounds} "
        "rounds; it may need more in a real run"
        for place, rounds in body.ended_loops.items()
    ]
    if count := len(body.failed_assertions):
        what = "1 failed assertion was" if count == 1 else f"{count} failed assertions were"
        places = listed(tuple(dict.fromkeys(body.failed_assertions)))
        cause = "since values on a virtual GPU are not real in general"
        notes.append(f"{what} passed over, {cause}; it may fail on a card too: {places}")
    return notes
