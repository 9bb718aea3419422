"""The state of the one pass that a process on virtual cards is making. It imports no torch.

Wrapped kernels, patches and the user's rewritten code all reach it through ``current``.
"""

from __future__ import annotations

import contextlib
import json
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING

from .._core.findings import Findings, log_size, read_findings
from . import runtime

if TYPE_CHECKING:
    from .sites import Sites

_GUESS_FILE = "guess"


@dataclass
class Recorder:
    """What a pass is told to do, and what it has seen so far."""

    folder: Path | None = None
    """The virtual machine's, in which all its processes log their findings."""
    generous: bool = True
    """The guess for a value that is not real."""
    flipped: Collection[str] = ()
    numbers: str = "ends"
    doubts: bool = False
    """These three are as in ``protocol.Pass``."""
    ends_loops: bool = False
    """Whether a line that reads too many guesses is an error, as it is in a marked step."""
    reads: Counter[str] = field(default_factory=Counter)
    """How many guesses each line has read."""
    bounds: dict[int, tuple[object, tuple[int, int]]] = field(default_factory=dict)
    """The type and the bounds of unknown integers, by the address of their storage."""
    floats_read: int = 0
    number_lines: set[tuple[str, int]] = field(default_factory=set)
    """The lines that were running while a guessed number or a time was read."""
    sites: Sites | None = None
    filled_bytes: int = 0
    """How much of large host tensors has been written."""
    refusals_left: int = 0
    """The allocations that cards will still refuse before their limit is lifted."""
    claims: Callable[[str], bool] | None = None
    """While tests are collected: ``Askers.claim``."""

    on_line: Callable[[str], None] | None = None
    """Told each line of a test as it starts. Only a pass through a body has this and the rest."""
    assertion_lines: Collection[str] = ()
    uncertain: bool = False
    """The body is known to have read a value that a card might not give."""
    logs_are_read: bool = True
    """The test may read what it prints or logs."""
    has_drawn: bool = False
    device_assert: str = ""
    """The operator whose kernel has asserted, and its line."""
    failed_assertions: list[str] = field(default_factory=list)
    expected_failures: int = 0
    """How many blocks that catch a failed assertion are running."""
    rounds: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each loop: its rounds in a row that read a guess, and the guesses so far."""
    ended_loops: dict[str, int] = field(default_factory=dict)
    operands: dict[str, tuple[object, ...]] = field(default_factory=dict)
    """What each comparison of floats was last given."""
    answered: int = 0
    """How many comparisons a guess has decided."""
    overflowed_in_thread: bool = False

    def __post_init__(self) -> None:
        self._log_start = log_size(self.folder) if self.folder else 0

    def findings(self) -> Findings:
        """Return what all the machine's processes have logged during this pass."""
        return read_findings(self.folder, self._log_start) if self.folder else Findings()

    def answer(self, site: str, natural: bool) -> bool:
        """Log and return the answer for a site: the other one, if the judge has flipped it."""
        answer = natural != (site in self.flipped)
        runtime.report(b"answer", f"{answer:d} {site}".encode(errors="replace"))
        return answer

    def note_number(self, frame: FrameType | None) -> None:
        """Note the lines through which a number that is not real is about to be returned."""
        while frame and self.on_line:
            self.number_lines.add((frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back

    def hand_down(self) -> None:
        """Have the processes that this pass starts make the same guesses."""
        if self.folder:
            guess = [self.generous, list(self.flipped), self.numbers, self.doubts]
            (self.folder / _GUESS_FILE).write_text(json.dumps(guess), encoding="ascii")

    def only_checks(self, place: str) -> bool:
        """Return whether a line is an assertion of a body, so that no guess steers the program."""
        return place in self.assertion_lines

    def pass_over(self, place: str) -> bool:
        """Count a failed assertion and return true, unless all values read were certain."""
        if is_uncertain := self.is_uncertain():
            self.failed_assertions.append(place)
        return is_uncertain

    def is_uncertain(self) -> bool:
        """Return whether any process of the pass has read a value that a card might not give."""
        if self.uncertain:
            return True
        findings = self.findings()
        self.uncertain = findings.uncertain
        return findings.uncertain or findings.approximate


current = Recorder()
"""Outside a pass, as under ``run`` or in a test's own process, it guesses and nobody reads it."""


def inherit(folder: Path) -> None:
    """Make the guesses that a body's pass has handed down, if this process is part of one."""
    with contextlib.suppress(FileNotFoundError):
        guess = json.loads((folder / _GUESS_FILE).read_bytes())
        current.generous, current.flipped, current.numbers, current.doubts = guess
        runtime.set_generous(current.generous)


@contextlib.contextmanager
def recording(recorder: Recorder) -> Iterator[Recorder]:
    """Make one pass within this context."""
    global current
    runtime.forget_findings()
    runtime.forget_error()  # or the first launch would raise what the last test left unread
    outer, current = current, recorder
    runtime.set_generous(recorder.generous)
    try:
        yield recorder
    finally:
        current = outer
        runtime.set_generous(outer.generous)
