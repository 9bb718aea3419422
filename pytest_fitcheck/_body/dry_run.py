"""Dry-running one body, as often as it takes to tell whether it fits and what it needs."""

from __future__ import annotations

import dataclasses
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from .._core.allocator.trace import CATEGORIES
from .._core.cards_file import Peak
from .._core.device import Device
from .._core.findings import (
    CONTEXT_NOTE,
    Findings,
    Refusal,
    describe_refusals,
    listed,
    log_size,
    read_findings,
)
from .._core.result import SIMULATED, VIRTUAL, Memory, Outcome, Result
from .._core.units import format_size
from .._ml import torch_compat as compat
from .._ml.tracing.guesses import undecided
from .._virtual import runtime, values
from . import body_state, generation, host_memory
from .cards import SMALL_BYTES, Cards, seed_generators
from .folders import private_folder, scratch_folder
from .meter import BodyMeter
from .processes import Started

_NEEDS_NEW_PROCESS = re.compile("re-initialize CUDA in forked|has (already )?been initiali[sz]ed")
_TRACEBACKS = "_io/saferepr.py"  # pytest reads tensors there to show a failure


@dataclass(frozen=True)
class Ending:
    """How a body ended. With no field set, it reached its end."""

    skipped: str | None = None
    error: str | None = None
    """What it raised, with the line of the test."""
    out_of_memory: bool = False
    refuses_values: bool = False
    """The error is of a kind by which a program rejects a value."""


class NeedsNewProcess(Exception):
    """What earlier tests did to this process may have changed the verdict."""


@dataclass(frozen=True)
class _Run:
    """One pass through a body, made by ``BodyDryRun._run``."""

    ending: Ending
    memory: Memory
    findings: Findings
    notes: list[str]
    guessed_at: tuple[str, ...]
    """The places, outside assertions, at which it read values that are not real."""
    overflows: bool
    refusals: int
    """How often a card's allocator ran out of memory."""


class BodyDryRun:
    """Runs bodies one after another in this process, each from empty cards."""

    def __init__(self, device: Device, count: int) -> None:
        self.cards = Cards(count)
        self.leaked_bytes = 0
        """What the last body left on the cards, if that is more than libraries' caches."""
        self.is_spent = False
        """The last body left this process unfit for another."""
        self.starts_processes = False
        self._device = device
        self._inherited_bytes = 0
        self._was_refused = False
        self._refusals_until_unlimited = 0
        self._observes_refusals = False
        self._imports_were_uncertain = read_findings(scratch_folder()).uncertain
        values.guesses.harmless = body_state.assertion_lines

    def result(self, execute: Callable[[], Ending], *, is_first: bool) -> Result:
        """Return the outcome of the body that ``execute`` runs, with its fixtures.

        Raise ``NeedsNewProcess`` if the outcome may be due to an earlier test, which it is not for
        the test that ``is_first`` in this process.
        """
        self.leaked_bytes, self.starts_processes = 0, False
        runs = [self._run_to_the_end(execute, generous=True)]
        tainted = (runs[0].overflows and self._inherited_bytes) or _misses_leftovers(runs[0])
        # A fixture or a cache may hold what an earlier test concluded from a refusal.
        tainted = tainted or (self._was_refused and not runs[0].findings.refused)
        self._was_refused |= bool(runs[0].findings.refused)
        if not is_first and (tainted or _NEEDS_NEW_PROCESS.search(runs[0].ending.error or "")):
            raise NeedsNewProcess
        first = runs[0]
        may_differ = not first.ending.error or first.overflows or first.ending.refuses_values
        if first.guessed_at and may_differ and not (self.is_spent or first.findings.refused):
            runs.append(self._run_to_the_end(execute, generous=False))
        self._inherited_bytes = sum(self.cards.empty()) if not self.is_spent else 0
        return _combined(runs)

    def _run_to_the_end(self, execute: Callable[[], Ending], *, generous: bool) -> _Run:
        """Run, and after an overflow run again on cards that refuse nothing, to learn the need."""
        capped = self._run(execute, generous=generous)
        if not capped.overflows or capped.findings.refused:
            return capped
        more = max(capped.memory.required_bytes, (self._device.total_bytes or 0) + 1)
        memory = dataclasses.replace(capped.memory, required_bytes=more, at_least=True)
        if self.is_spent:
            return dataclasses.replace(capped, memory=memory)
        # The errors that the body caught have to happen again, or it would take another path.
        self._lift_limit_after(max(capped.refusals - 1, 0))
        try:
            whole = self._run(execute, generous=generous, capped=False)
        finally:
            self._refusals_until_unlimited = 0
            runtime.lift_limit(False)
        if not capped.ending.out_of_memory and whole.memory.required_bytes < more:
            return dataclasses.replace(capped, overflows=False)  # its error had another cause
        if whole.memory.required_bytes >= more or not whole.ending.error:
            need = max(whole.memory.required_bytes, more)
            memory = dataclasses.replace(
                whole.memory, required_bytes=need, at_least=bool(whole.ending.error)
            )
        findings = dataclasses.replace(whole.findings, failed=capped.findings.failed, refused=())
        return dataclasses.replace(
            whole, ending=capped.ending, memory=memory, findings=findings, overflows=True
        )

    def _lift_limit_after(self, refusals: int) -> None:
        self._refusals_until_unlimited = refusals
        runtime.lift_limit(not refusals)
        if refusals and not self._observes_refusals:
            self._observes_refusals = True
            compat.on_out_of_memory(self._count_refusal)

    def _count_refusal(self) -> None:
        self._refusals_until_unlimited -= 1
        if self._refusals_until_unlimited == 0:
            runtime.lift_limit(True)

    def _run(self, execute: Callable[[], Ending], *, generous: bool, capped: bool = True) -> _Run:
        folder, guesses = scratch_folder(), values.guesses
        start, refused = log_size(folder), self.cards.refusals()
        inherited = self.cards.empty()
        runtime.forget_findings()
        host_memory.restart_budget()
        guesses.generous = generous
        guesses.reads.clear()
        seed_generators()
        meter, started = BodyMeter(self.cards.kept_bytes), Started()
        observed = body_state.Observed(
            meter.line_starts,
            guesses.reads.total,
            lambda: read_findings(folder, start).uncertain,
            uncertain=self._imports_were_uncertain,
        )
        with meter.running(), started.watching(), body_state.watching(observed):
            ending = execute()
        peaks, findings = self.cards.peaks(), read_findings(folder, start)
        self.starts_processes |= bool(started)
        capacity = self._device.total_bytes if capped else None
        memory, notes = self._fullest(meter.memories(self._device, capacity), peaks, bool(started))
        if observed.failed_assertions and not ending.error and (failure := started.failure()):
            ending = Ending(
                error=f"{failure}, and {observed.failed_assertions[0]} asserts otherwise"
            )
        if cause := next(iter((*findings.failed, *findings.stuck)), None):
            if ending.error or observed.failed_assertions:
                error = "; ".join(filter(None, (cause, ending.error)))
                ending = dataclasses.replace(ending, error=error)
            else:
                notes.append(f"{cause}, and the test went on")
        overflows = bool(findings.full) and (ending.out_of_memory or bool(ending.error and started))
        if capacity and not overflows:
            need = min(memory.required_bytes, capacity)
            memory = dataclasses.replace(memory, required_bytes=need)
        refusals = self.cards.refusals() - refused
        self._check_leftovers(inherited)
        places = [p for p in (*guesses.reads, *findings.assumed) if not guesses.is_harmless(p)]
        places = [place for place in places if _TRACEBACKS not in place]
        notes += _notes_on(observed)
        if refusals and capped and not ending.error:
            notes.append("the test ran out of memory, and caught that itself")
        return _Run(
            ending, memory, findings, notes, tuple(dict.fromkeys(places)), overflows, refusals
        )

    def _check_leftovers(self, inherited: list[int]) -> None:
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            left = sum(self.cards.empty()) - sum(inherited)
        except RuntimeError:  # an assert has broken the context
            self.is_spent = True
            return
        if left >= SMALL_BYTES:
            self.leaked_bytes = max(self.leaked_bytes, left)
        self.is_spent |= self.cards.are_in_use()

    def _fullest(
        self, memories: list[Memory], peaks: list[Peak], has_processes: bool
    ) -> tuple[Memory, list[str]]:
        """Return the memory of the fullest card, with what the body's processes held on it."""
        nothing = Memory(source=SIMULATED, engine=VIRTUAL, required_bytes=0)
        choices: list[tuple[Memory, list[str]]] = []
        for index, peak in enumerate(peaks):
            own, notes = memories[index] if index < len(memories) else nothing, []
            allocated, reserved = own.peak_allocated_bytes or 0, own.peak_reserved_bytes or 0
            others = peak.without_contexts - reserved if has_processes else 0
            need = own.required_bytes
            if others > SMALL_BYTES or (others > 0 and not reserved and not self._inherited_bytes):
                need, allocated, reserved = peak.total, allocated + others, reserved + others
                notes.append("the peaks include all that processes started by the test reserved")
            own = dataclasses.replace(
                own,
                required_bytes=need,
                peak_allocated_bytes=allocated,
                peak_reserved_bytes=reserved,
            )
            choices.append((own, notes))
        return max(choices, key=lambda choice: choice[0].required_bytes)


def stopped(refusals: Sequence[Refusal], error: str | None = None) -> Result:
    """Return ``unknown`` for a test whose verdict may hang on what the sandbox refused."""
    message = "; ".join(filter(None, [describe_refusals(refusals), error]))
    return Result(outcome=Outcome.UNKNOWN, source=SIMULATED, engine=VIRTUAL, message=message)


def _refusals_that_count(run: _Run) -> tuple[Refusal, ...]:
    """Return those that the body knew of, and a library's too if the body then stopped early."""
    stopped_early = run.ending.skipped is not None or (run.ending.error and not run.overflows)
    return run.findings.refused or (run.findings.aside if stopped_early else ())


def _misses_leftovers(run: _Run) -> bool:
    """Return whether a body may have failed because this process remembers a dropped file.

    The Hub's client looks for its caches anew in each call, so those do not count.
    """
    if run.ending.skipped is None and (not run.ending.error or run.overflows):
        return False
    constants = sys.modules.get("huggingface_hub.constants")
    caches = [constants.HF_HOME, constants.HF_HUB_CACHE] if constants else []
    folders = [private_folder() / "hub", *(Path(cache).resolve() for cache in caches)]
    return any(
        not any(path.is_relative_to(folder) or folder.is_relative_to(path) for folder in folders)
        for path in map(Path, run.findings.missed)
        if "__pycache__" not in path.parts
    )


def _combined(runs: list[_Run]) -> Result:
    """Return the result of the costlier guess, unless the guesses disagree on whether it fits."""
    for run in runs:
        if refusals := _refusals_that_count(run):
            return stopped(refusals, run.ending.error)
    possible = [run for run in runs if run.overflows or not run.ending.error]
    if not possible or (runs[0] not in possible and not runs[0].ending.refuses_values):
        possible = runs[:1]
    run = max(possible, key=lambda run: (run.overflows, run.memory.required_bytes))
    places = tuple(dict.fromkeys(place for each in runs for place in each.guessed_at))
    notes = [*run.notes, *run.findings.notes(), *_guess_notes(places)]
    if run.findings.aside:
        notes.append(f"the test went on, though {describe_refusals(run.findings.aside)}")
    if run.memory.required_bytes:
        notes.append(CONTEXT_NOTE)
    result = Result(
        outcome=Outcome.OK, source=SIMULATED, engine=VIRTUAL, memory=run.memory, notes=tuple(notes)
    )
    if run.overflows:
        where = next(iter(run.findings.failed), _at_the_peak(run.memory))
        result = dataclasses.replace(result, outcome=Outcome.OOM, message=where)
        if all(each.overflows or each.ending.refuses_values for each in runs):
            return result
        return undecided(result, listed(places))
    if run.ending.skipped is not None:
        message = f"the test skips itself: {run.ending.skipped}"
        return dataclasses.replace(
            result, outcome=Outcome.UNSUPPORTED, message=message, memory=None
        )
    if run.ending.error:
        memory = dataclasses.replace(run.memory, at_least=True)
        return dataclasses.replace(
            result, outcome=Outcome.UNKNOWN, message=run.ending.error, memory=memory
        )
    return result


def _at_the_peak(memory: Memory) -> str:
    sizes = {name: memory.breakdown.get(name, 0) for name in CATEGORIES}
    parts = [
        f"{format_size(size)} of {name.replace('_', ' ')}"
        for name, size in sorted(sizes.items(), key=lambda item: -item[1])
        if size > sum(sizes.values()) / 50
    ]
    if not memory.peak_module:
        return ""
    return f"the peak is at {memory.peak_module}" + (f", with {', '.join(parts)}" if parts else "")


def _notes_on(observed: body_state.Observed) -> list[str]:
    notes = [
        f"the loop at {place} waits for a value that is not real, and was ended after {rounds} "
        "rounds; it may need more in a real run"
        for place, rounds in observed.ended_loops.items()
    ]
    if count := len(observed.failed_assertions):
        what = "1 failed assertion was" if count == 1 else f"{count} failed assertions were"
        places = listed(tuple(dict.fromkeys(observed.failed_assertions)))
        cause = "since values on a virtual GPU are not real in general"
        notes.append(f"{what} passed over, {cause}; it may fail on a card too: {places}")
    return notes


def _guess_notes(places: tuple[str, ...]) -> list[str]:
    notes = []
    if generation.PLACE in places:
        notes.append("where generation stops is not known, so it ran to its limit of tokens")
    if lines := tuple(place for place in places if place != generation.PLACE):
        notes.append(f"tensor values were assumed at {listed(lines)}; the largest case is given")
    return notes
