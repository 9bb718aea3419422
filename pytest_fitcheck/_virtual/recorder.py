"""The state of the one pass that a process on virtual cards is making. It imports no torch.

Wrapped kernels, patches and the user's rewritten code all reach it through ``current``.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .._core.findings import Findings, log_size, read_findings
from . import runtime


@dataclass
class Recorder:
    """What a pass is told to do, and what it has seen so far."""

    folder: Path | None = None
    """The virtual machine's, in which all its processes log their findings."""
    generous: bool = True
    """The guess for a value that is not real."""
    ends_loops: bool = False
    """Whether a line that reads too many guesses is an error, as it is in a marked step."""
    reads: Counter[str] = field(default_factory=Counter)
    """How many guesses each line has read."""
    filled_bytes: int = 0
    """How much of large host tensors has been written."""
    refusals_left: int = 0
    """The allocations that cards will still refuse before their limit is lifted."""

    on_line: Callable[[str], None] | None = None
    """Told each line of a test as it starts. Only a pass through a body has this and the rest."""
    assertion_lines: Collection[str] = ()
    uncertain: bool = False
    """The body is known to have read a value that a card might not give."""
    failed_assertions: list[str] = field(default_factory=list)
    expected_failures: int = 0
    """How many blocks that catch a failed assertion are running."""
    rounds: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each loop: its rounds in a row that read a guess, and the guesses so far."""
    ended_loops: dict[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._log_start = log_size(self.folder) if self.folder else 0

    def findings(self) -> Findings:
        """Return what all the machine's processes have logged during this pass."""
        return read_findings(self.folder, self._log_start) if self.folder else Findings()

    def only_checks(self, place: str) -> bool:
        """Return whether a line is an assertion of a body, so that no guess steers the program."""
        return place in self.assertion_lines

    def pass_over(self, place: str) -> bool:
        """Count a failed assertion and return true, unless all values read were certain."""
        self.uncertain = self.uncertain or self.findings().uncertain
        if self.uncertain:
            self.failed_assertions.append(place)
        return self.uncertain


current = Recorder()
"""Outside a pass, as under ``run`` or in a test's own process, it guesses and nobody reads it."""


@contextlib.contextmanager
def recording(recorder: Recorder) -> Iterator[Recorder]:
    """Make one pass within this context."""
    global current
    runtime.forget_findings()
    outer, current = current, recorder
    try:
        yield recorder
    finally:
        current = outer
