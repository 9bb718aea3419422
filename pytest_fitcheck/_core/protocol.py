"""What a parent asks of its children, and their replies. Each is a line of JSON, never a pickle.

A worker dry-runs marked steps, and a child pytest dry-runs bodies. Both speak this protocol.
"""

from __future__ import annotations

import json
from typing import TypeVar

import msgspec

from .device import Accelerators, Device, Target
from .failure import Cause
from .recording import Ending, Recording
from .result import META, Memory
from .str_enum import StrEnum
from .user_code.encoding import EncodedWorkload


class _Subject(msgspec.Struct, tag=True, frozen=True):
    """What a question is about. All of it goes into the cache key."""

    device: Device
    """Without its free memory, index and UUID, which change no result."""
    capacity: int | None


class Step(_Subject, frozen=True):
    """The step that a mark describes."""

    workload: EncodedWorkload
    torch_settings: dict[str, bool | str]


class CollectedTest(_Subject, frozen=True):
    """A test that a child pytest has collected. Only that child knows its functions."""

    nodeid: str
    changes: dict[str, object]
    """The fields that differ from those of its marks."""


class _Question(msgspec.Struct, tag=True, frozen=True):
    subject: Step | CollectedTest


class Numbers(StrEnum):
    """What a pass gives for the numbers that are not known."""

    ENDS = "ends"
    """The highest or the lowest, and for one with no bounds a number near 1 or near 0."""
    MIDDLE = "middle"
    HIGHEST = "highest"
    """The highest also where indices were made up, and all that is computed from them."""
    STRETCHED = "stretched"
    """A far larger number for each that has no bounds, to show whether a size hangs on it."""


class Pass(msgspec.Struct, frozen=True):
    """How to go through a step or a body once. The judge chooses each."""

    generous: bool = True
    """Which of two guesses answers a read of a value that is not real."""
    flipped: tuple[str, ...] = ()
    """The sites that get the other answer."""
    numbers: Numbers = Numbers.ENDS
    lift_limit_after: int | None = None
    """Refuse only so many allocations, and none after those, to learn the whole need."""
    fresh: bool = False
    """Use a process in which no other test has run."""
    doubts: bool = False
    """For a body: use other seeds, and take its reads of inexact values for guesses too."""
    in_order: bool = False
    """For a body: keep what the tests before it have left on the cards, as a real run does."""


class Request(_Question, frozen=True):
    """Dry-run a step or a body once."""

    engine: str
    how: Pass = Pass()
    runs_body: bool = False
    local: bool = False
    """Use the device at hand. Under ``run``, that is a virtual card."""
    cards: int = 1
    learns_need: bool = True
    """After an overflow on a virtual card, another pass is worth its time."""
    keeps_fixtures: bool = True
    """For a body: its wide fixtures may live on, since no real test runs next."""
    defers: bool = False
    """On ``meta``: stop where a card would run different code, since a better engine can go on."""
    skewed: bool = False
    """On ``meta``, under expert parallelism: send as many tokens to one rank as can go there."""


class ProfileModel(_Question, frozen=True):
    """Build the model without weights, and describe it."""


class CheckSafety(_Question, frozen=True):
    """Find out whether a smaller batch or checkpointing would change what the step computes."""


class PredictBatch(_Question, frozen=True):
    """Estimate the largest batch that needs at most ``budget`` bytes, from one trace."""

    budget: int


class DatasetLength(_Question, frozen=True):
    """Work out the number of tokens that ``seq_len="p95"`` or ``"max"`` stands for."""


Question = Request | ProfileModel | CheckSafety | PredictBatch | DatasetLength


class Conditions(msgspec.Struct, frozen=True):
    """The state of the machine as a question is asked. None of it goes into the cache key."""

    device: Device
    others_bytes: int | None = None
    """What other programs hold on the card, if the driver tells."""
    own_bytes: int = 0
    """What the contexts of this run's processes take on the card."""


class Ask(msgspec.Struct, tag=True, frozen=True):
    """Answer a question."""

    question: Question
    conditions: Conditions
    free_ram: int
    trace_scope: str = ""
    """Questions with the same scope may share one trace among cards."""


class Answer(msgspec.Struct, tag=True, frozen=True):
    """The reply to ``Ask``."""

    recording: Recording
    dependencies: dict[str, str | None] = {}
    """For a body: those that its process has not given before."""
    keyed: bool = True
    """``dependencies`` has all that the dry run read, so the recording may be stored."""
    spent: bool = False
    """The dry run left something that would change the next, so the child has to be replaced."""


class Inspect(msgspec.Struct, tag=True, frozen=True):
    """To a worker: run a kernel on each accelerator, to learn which work."""


class Inspected(msgspec.Struct, tag=True, frozen=True):
    """The reply to ``Inspect``."""

    accelerators: Accelerators


class ImportLibraries(msgspec.Struct, tag=True, frozen=True):
    """To a worker: import what a workload needs, so that this is not part of a dry run's time."""

    workload: EncodedWorkload


class Imported(msgspec.Struct, tag=True, frozen=True):
    """The reply to ``ImportLibraries``."""


class Collect(msgspec.Struct, tag=True, frozen=True):
    """To a child pytest, first: collect with these ``arguments``, on the cards of ``target``."""

    arguments: list[str]
    target: Target
    version: str
    """A digest of fitcheck and of all that is installed."""


class Marks(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a collected test's marks say. The parent of a plan of bodies imports no test."""

    fields: dict[str, object] = {}
    """Those that are not at their defaults, as ``Workload.describe`` gives them."""
    code: list[str] = []
    """The fields that hold a function or a config, of which ``fields`` has only the name."""
    bindings: dict[str, str] = {}
    notes: list[str] = []
    mistake: str | None = None
    takes_fit: bool = False
    reachable: list[str] = []
    """The fields whose healed value the test would see."""
    expects_failure: bool = False
    variant: str = ""


class Problem(msgspec.Struct, frozen=True):
    """A file or a class that was skipped, or that failed, as it was collected."""

    nodeid: str
    skipped: bool
    text: str


class Collected(msgspec.Struct, tag=True, frozen=True):
    """The reply to ``Collect``."""

    locations: dict[str, tuple[str, int | None, str]] = {}
    """The node id and the location of each selected test, in order."""
    marks: dict[str, Marks] = {}
    in_other_groups: list[str] = []
    """The tests that pytest-split would deselect on this card."""
    problems: list[Problem] = []
    dependencies: dict[str, str | None] = {}
    """All that collecting has read. The parent fills in the states that are ``None``."""
    shared: dict[str, str | None] = {}
    """Those that every test depends on."""
    scope: list[str] = []
    """The settings and the imports that bear on every test. They go into its cache key."""
    can_fork: bool = False
    has_started_cuda: bool = False
    failure: str = ""
    """Why pytest could not start."""


class Begin(msgspec.Struct, tag=True, frozen=True):
    """To a child pytest: start a process in which no test has run, on the cards of ``target``."""

    target: Target


class Begun(msgspec.Struct, tag=True, frozen=True):
    """The reply to ``Begin``."""

    pid: int


class End(msgspec.Struct, tag=True, frozen=True):
    """To that process: tear down the fixtures, and exit."""


class Ended(msgspec.Struct, tag=True, frozen=True):
    """From the child pytest, once that process has ended in any way."""

    status: int
    can_go_on: bool
    """The files are again as they were after collection."""


class CommandPass(msgspec.Struct, frozen=True):
    """To each process of a command under ``run``, through a variable."""

    how: Pass
    target: Target
    folder: str
    steps: int | None
    """Exit after so many steps of an optimizer."""
    snapshot: str
    """Where to save the allocator's history, if anywhere."""


class ProcessRecord(msgspec.Struct, frozen=True):
    """What one such process leaves in ``PROCESSES_FOLDER`` as it exits."""

    memories: list[Memory]
    ending: Recording | None
    """If an error has ended it."""
    refusals: int
    requested_bytes: int


PROCESSES_FOLDER = "processes"
Message = Ask | Inspect | ImportLibraries | Collect | Begin | End
Reply = TypeVar("Reply", Answer, Inspected, Imported, Collected, Begun)


class Envelope(msgspec.Struct, frozen=True):
    """A message. A worker also takes on the environment, folder and import path of its parent."""

    message: Message
    environ: dict[str, str] = {}
    folder: str = ""
    import_path: list[str] = []


_Struct = TypeVar("_Struct", bound=msgspec.Struct)


def encode(message: msgspec.Struct) -> bytes:
    """Return a message as JSON.

    ``json`` writes it, since msgspec's encoder drops a config's infinities, and refuses the
    surrogates that a path may hold.
    """
    return json.dumps(msgspec.to_builtins(message)).encode()


def decode(line: bytes, kind: type[_Struct]) -> _Struct:
    """Return the message that ``encode`` made this line from."""
    return msgspec.convert(json.loads(line), kind)


def engine_of(question: Question) -> str:
    """Return the engine that answers a question."""
    return question.engine if isinstance(question, Request) else META


def step_of(question: Question) -> Step:
    """Return the subject of a question to a worker, which knows no collected test."""
    assert isinstance(question.subject, Step)
    return question.subject


def lost(question: Question, message: str) -> Recording:
    """Return the recording of a dry run that gave no answer, for a cause that may pass."""
    cause, engine = Cause.TIMEOUT if "timed out" in message else Cause.CRASH, engine_of(question)
    return Recording(
        ending=Ending.LOST, engine=engine, message=message, transient=True, cause=cause
    )
