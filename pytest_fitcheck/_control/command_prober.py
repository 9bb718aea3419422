"""Dry-running a command for the judge: one run of it is one pass."""

from __future__ import annotations

import dataclasses
import os
import signal
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from .._core import protocol
from .._core.cards_file import read_peaks
from .._core.device import BODY_VARIABLE, COMMAND_VARIABLE, Target
from .._core.failure import Cause
from .._core.findings import read_findings
from .._core.fullest import fullest
from .._core.protocol import CommandPass, ProcessRecord, Request
from .._core.recording import BodyFacts, Ending, Recording
from .._core.result import VIRTUAL, Outcome, Result
from .._core.search import largest_passing
from .judge.passes import settle
from .launch.allowed import Allowed
from .launch.command import Ran, run_command
from .launch.launcher import Launcher


class CommandProber:
    """Only the first pass has the terminal and what is allowed, so that effects happen once."""

    def __init__(self, allowed: Allowed, steps: int | None, snapshot: Path | None) -> None:
        self.first: Ran | None = None
        self._allowed, self._steps, self._snapshot = allowed, steps, snapshot
        self.snapshot = b""
        """Of the last pass that made one."""

    def dry_run(self, command: Sequence[str], target: Target) -> Result:
        """Return the result of all the passes that the judge asks for."""
        subject = protocol.CollectedTest(target.device, target.capacity_bytes, "", {})
        request = Request(subject, VIRTUAL, runs_body=True)
        return settle(request, lambda each: self._record(command, target, each))

    def _record(self, command: Sequence[str], target: Target, request: Request) -> Recording:
        if self.first and (self.first.status < 0 or self._allowed.everything):
            why = "a signal ended it" if self.first.status < 0 else "there is no sandbox"
            return protocol.lost(request, f"it takes another run to tell, and {why}")
        found: list[Recording] = []

        def environ(launcher: Launcher) -> Mapping[str, str]:
            kept = str(launcher.folder / "snapshot") if self._snapshot else ""
            asked = CommandPass(request.how, target, str(Path.cwd()), self._steps, kept)
            own = {COMMAND_VARIABLE: protocol.encode(asked).decode(), BODY_VARIABLE: "1"}
            return {**os.environ, **own, "DISABLE_SAFETENSORS_CONVERSION": "1"}

        def read(folder: Path, status: int) -> None:
            found.append(_recording(folder, status, target))
            if (path := folder / "snapshot").exists():
                self.snapshot = path.read_bytes()

        allowed = Allowed() if self.first else self._allowed
        ran = run_command(command, target, allowed, environ, read, is_shown=not self.first)
        self.first = self.first or ran
        if ran.status == -signal.SIGINT and ran is not self.first:
            raise KeyboardInterrupt
        return found[0]


def _recording(folder: Path, status: int, target: Target) -> Recording:
    """Join what each process of a pass has recorded."""
    paths = sorted(folder.glob(f"{protocol.PROCESSES_FOLDER}/[0-9]*"))
    records = [protocol.decode(path.read_bytes(), ProcessRecord) for path in paths]
    by_card = zip(*(record.memories for record in records if record.memories), strict=False)
    memories = [max(each, key=lambda memory: memory.required_bytes) for each in by_card]
    findings, peaks = read_findings(folder), read_peaks(folder, target.count)
    memory, _ = fullest(memories, peaks, True, 0)
    raised = sorted(
        filter(None, (r.ending for r in records)), key=lambda e: e.cause is Cause.PROCESS
    )
    ended = Recording(ending=Ending.COMPLETED)
    if status:
        words = f"the command ended with status {status}"
        ended = (
            raised[0]
            if raised
            else Recording(ending=Ending.RAISED, message=words, cause=Cause.PROCESS)
        )
    facts = dataclasses.replace(
        ended.body or BodyFacts(),
        allocator_refusals=max((record.refusals for record in records), default=len(findings.full)),
        started_processes=len(records) != 1,
        uncertain=findings.uncertain,
    )
    return dataclasses.replace(
        ended,
        engine=VIRTUAL,
        memory=memory,
        guessed_at=findings.assumed,
        findings=dataclasses.replace(findings, errors=()),
        body=facts,
        requested_bytes=sum(record.requested_bytes for record in records),
    )


def largest_fitting(
    low: int, high: int, capacity: int, dry_run: Callable[[int], Result]
) -> tuple[int | None, dict[int, Result]]:
    """Return the largest number that fits, and each result. It is ``None`` if one is unknown."""
    results: dict[int, Result] = {}

    def measure(number: int) -> tuple[bool, int | None]:
        result = results[number] = dry_run(number)
        need = None if not result.memory or result.memory.at_least else result.memory.required_bytes
        return result.outcome is Outcome.OK, need

    def is_decided() -> bool:
        return all(each.outcome in (Outcome.OK, Outcome.OOM) for each in results.values())

    numbers = range(low, high + 1)
    found = largest_passing(numbers, measure, budget=capacity, may_continue=is_decided)
    return found if is_decided() else None, results
