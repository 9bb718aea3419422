"""What a child saw in one pass through a marked step or a body. It holds no conclusion."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from .findings import Findings, Refusal
from .result import Found, Held
from .str_enum import StrEnum

END_OF_GENERATION = "the end of a generation"
"""Stands in ``guessed_at`` for the question whether a token that is not real was the last."""


class Ending(StrEnum):
    """How a pass ended. The recording's ``message`` has the words of any but the first two."""

    COMPLETED = "completed"
    OUT_OF_MEMORY = "out_of_memory"
    SKIPPED = "skipped"
    """The test skipped itself."""
    REJECTED = "rejected"
    """The device or an installed library said that it cannot do what was asked."""
    MISTAKEN = "mistaken"
    """The user's settings or code raised an error that any device would give."""
    RAISED = "raised"
    """Any other error."""
    DEFERRED = "deferred"
    """``meta`` stopped at code that it would trace otherwise than a card runs."""
    LOST = "lost"
    """The child crashed, hung, or could not be asked."""


@dataclass(frozen=True, kw_only=True)
class Shortage:
    """The state of a device as it refused an allocation. All sizes are in bytes."""

    asked: int
    limit: int | None
    """What the dry run's tensors may take."""
    free_ram: int | None = None
    """For a device whose memory is the system's RAM: all that the dry run could get."""
    on_host: bool = False
    reserved: int = 0
    free: int | None = None
    """What the driver said was free, if it answered."""
    total: int = 0
    contexts: int = 0
    """What the contexts of this run's processes take."""
    foreign: int = 0
    """What other programs held as the dry run started."""


@dataclass(frozen=True, kw_only=True)
class BodyFacts:
    """What only a pass through a test's own body can show."""

    failed_assertions: tuple[str, ...] = ()
    """The line of each that was passed over."""
    ended_loops: Mapping[str, int] = field(default_factory=dict)
    """Each loop that waited for a value which is not real, and the rounds that it got."""
    allocator_refusals: int = 0
    most_bytes: int = 0
    """The most that all processes have held on a card, with their contexts."""
    started_processes: bool = False
    failed_process: str | None = None
    overflowed_in_thread: bool = False
    uncertain: bool = False
    """It read a value that a card might not give."""
    raised_after_uncertain: bool = False
    raised_on_devices: bool = False
    """Its error is one of devices, types or the card."""
    held: tuple[Held, ...] = ()
    leaked_bytes: int = 0
    """What it left on the cards, if that is more than libraries' caches."""
    refused_on_import: tuple[Refusal, ...] = ()
    """What the sandbox refused the test's own file, or a ``conftest.py`` above it."""
    refused_on_any_import: tuple[Refusal, ...] = ()

    follows_others: bool = False
    """Other tests have run in this process. The fields below say what they left."""
    inherited_bytes: int = 0
    follows_refusal: bool = False
    missed_leftovers: bool = False
    """It looked for a file that an earlier pass had made, and that has been dropped."""
    may_have_left_values: bool = False
    """For later tests to read. This is checked only once a test has asked about the card."""
    needs_untouched_process: bool = False
    """It ended in an error that says so, such as CUDA's in a forked child."""


@dataclass(frozen=True, kw_only=True)
class Recording(Found):
    """A child's answer to one question. ``_control/judge`` turns recordings into a ``Result``."""

    ending: Ending
    guessed_at: tuple[str, ...] = ()
    """The lines at which values that are not real could steer the program."""
    refuses_values: bool = False
    """It ended in an error of a kind by which a program rejects a value."""
    certain_bytes: int = 0
    """On ``meta``: the need of all that was allocated before the first guess."""
    overflows_before_guessing: bool = False
    """The judge sets this as it joins a pass that overflowed with one that went on."""
    requested_bytes: int = 0
    """On a virtual card: the sum of all allocations, which any change of a size shows in."""
    shortage: Shortage | None = None
    findings: Findings | None = None
    """On a virtual card: how the pass differed from one on a real card."""
    body: BodyFacts | None = None
