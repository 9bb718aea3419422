"""What a run on virtual cards did that a real card would have done otherwise."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .allocator.runtime import NCCL_NOTE

_MAX_NAMED = 3
READS_FILE = "reads"
"""The sandbox's log of what a body has read."""
LINE_FILE = "line"
"""Its first line names the line of the test that a child is running."""
# benchmarks/scripts.py gives these figures.
CONTEXT_NOTE = (
    "the need has the catalogue's size of the CUDA context; in published runs, a real card held a "
    "median of 0.2 GiB more beyond torch's counters, and at worst 2.2 GiB"
)
_TIMED_NOTE = (
    "times and readings on a virtual card are not real, so what is chosen by timing, such as "
    "inductor's padding of a matrix product, may need more on a card"
)


class Refusal(NamedTuple):
    """Something that the sandbox did not let through."""

    cure: str
    """What the user would have to allow."""
    what: str


@dataclass(frozen=True)
class Findings:
    """Made by ``read_findings`` from the log that ``native/findings.c`` and the sandbox write."""

    lacking: tuple[str, ...] = ()
    """The functions that were called and are not implemented."""
    uncounted: tuple[str, ...] = ()
    """The memory that a library would have asked for."""
    assumed: tuple[str, ...] = ()
    """The lines that read values which are not real."""
    answers: tuple[tuple[str, bool], ...] = ()
    """Each site at which a guess could steer the program, with an answer that it got there."""
    unbounded: tuple[str, ...] = ()
    """The lines that read numbers which could have any size."""
    workspaces: tuple[str, ...] = ()
    """The libraries and operators for whose workspace a size was guessed."""
    has_counts: bool = False
    """A number was read that has room between its bounds."""
    has_picks: bool = False
    """The user's code read what follows from made-up indices."""
    has_graphs: bool = False
    has_foreign_kernels: bool = False
    """A kernel was launched from outside torch's dispatcher, as Triton's are."""
    has_processes: bool = False
    """Another process has imported torch."""
    overflowed: tuple[str, ...] = ()
    """The threads and processes that an overflow ended."""
    timed: bool = False
    full: tuple[int, ...] = ()
    """The cards that refused an allocation."""
    unwritten: tuple[str, ...] = ()
    """What a body had on the host without its values."""
    has_nccl: bool = False
    failed: tuple[str, ...] = ()
    """The errors that ended processes which a body started, earliest first."""
    stuck: tuple[str, ...] = ()
    """The collectives that could not end, each with its cause."""
    uncertain: bool = False
    """A value was read that a card might not give: a guess, a draw, a rounded result or a time."""
    approximate: bool = False
    """Something was read that is good enough for a need or a skip, but not for an assertion."""
    unavailable: bool = False
    """A download from the Hub has failed."""
    asked: tuple[str, ...] = ()
    """The facts of the card that the program has asked for, and may remember."""
    used: tuple[str, ...] = ()
    """The facts of the card that kernels have used."""
    errors: tuple[str, ...] = ()
    """The errors that ended threads and processes, as ``_body/failures.py`` logs them."""
    refused: tuple[Refusal, ...] = ()
    """The refusals that may have changed what the program did."""
    aside: tuple[Refusal, ...] = ()
    """The refusals that only a library got to know of, such as those of its telemetry."""
    missed: tuple[str, ...] = ()
    """The paths that were looked for in vain, because an earlier test's files were dropped."""

    def notes(self) -> list[str]:
        """Return a sentence on what is lacking, and one on each kind of memory left out."""
        notes = [f"the virtual GPU lacks {listed(self.lacking)}"] if self.lacking else []
        notes += [_TIMED_NOTE] if self.timed else []
        notes += [f"the size of a workspace was guessed, for {name}" for name in self.workspaces]
        notes += [NCCL_NOTE] if self.has_nccl else []
        notes += [f"the dry run had no values for {what}" for what in self.unwritten]
        return notes + [f"the virtual GPU leaves out {memory}" for memory in self.uncounted]


def read_findings(folder: Path, start: int = 0) -> Findings:
    """Return what the processes of a machine have logged, from byte ``start`` on."""
    with (folder / "findings").open("rb") as log:
        log.seek(start)
        lines = log.read().decode("utf-8", "replace").split("\n")
    entries = [line.partition(" ") for line in dict.fromkeys(lines)]

    def texts(wanted: str) -> tuple[str, ...]:
        return tuple(text for kind, _, text in entries if kind == wanted)

    def refusals(wanted: str) -> tuple[Refusal, ...]:
        return tuple(Refusal(*text.partition("\t")[::2]) for text in texts(wanted))

    return Findings(
        lacking=texts("lacks"),
        uncounted=texts("uncounted"),
        assumed=texts("assumed"),
        answers=tuple((text[2:], text[0] == "1") for text in texts("answer")),
        unbounded=texts("unbounded"),
        workspaces=texts("workspace"),
        has_counts=bool(texts("counted")),
        has_picks=bool(texts("picked")),
        has_foreign_kernels=bool(texts("foreign")),
        has_graphs=bool(texts("graph")),
        has_processes=bool(texts("process")),
        overflowed=texts("overflowed"),
        timed=bool(texts("timed")),
        full=tuple(map(int, texts("full"))),
        unwritten=texts("unwritten"),
        has_nccl=bool(texts("nccl")),
        failed=texts("failed"),
        stuck=texts("stuck"),
        uncertain=bool(texts("uncertain") or texts("assumed") or texts("timed")),
        approximate=bool(texts("approximate")),
        unavailable=bool(texts("unavailable")),
        asked=texts("asked"),
        used=texts("used") + (("chip",) if texts("foreign") else ()),
        errors=texts("error"),
        refused=refusals("refused"),
        aside=refusals("aside"),
        missed=texts("missed"),
    )


def log_size(folder: Path) -> int:
    """Return the ``start`` from which ``read_findings`` gives only what is logged after now."""
    return (folder / "findings").stat().st_size


def describe_refusals(refusals: Sequence[Refusal], option: str = "--fitcheck-allow") -> str:
    """Return what the sandbox refused, and the value of ``option`` that lets it through."""
    named = list(dict.fromkeys(refusals))
    cures = list(dict.fromkeys(refusal.cure for refusal in named[:_MAX_NAMED]))
    value = "all" if "all" in cures else shlex.quote(",".join(cures))
    what = listed(tuple(refusal.what for refusal in named))
    return f"the sandbox refused {what}; {option}={value} lets that through"


def take_waits(folder: Path) -> tuple[str, ...]:
    """Return, and forget, which ranks have been waiting long for which, or were when killed."""
    waits = []
    for path in folder.glob("waiting-*"):
        with contextlib.suppress(OSError):  # the wait has just ended
            waits.append(path.read_text(encoding="ascii"))
            path.unlink()
    return tuple(sorted(waits))


def listed_lines(places: Sequence[str]) -> str:
    """Return the first few ``/whole/path.py:12`` as ``folder/file.py:12``, for people."""
    return listed(tuple("/".join(Path(place).parts[-2:]) for place in places))


def listed(names: tuple[str, ...]) -> str:
    """Return the first few names, and how many more there are."""
    more = len(names) - _MAX_NAMED
    return ", ".join(names[:_MAX_NAMED]) + (f" and {more} more" if more > 0 else "")
