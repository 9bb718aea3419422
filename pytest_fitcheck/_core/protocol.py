"""The requests that the worker answers, and its replies. Each is a line of JSON, never a pickle."""

from __future__ import annotations

import json
from typing import TypeVar

import msgspec

from .device import Accelerators, Device, on_virtual_cards
from .result import DEVICE, META, VIRTUAL, Outcome, Result, source_of
from .user_code.encoding import EncodedWorkload


class Inspect(msgspec.Struct, tag=True, frozen=True):
    """Run a kernel on each accelerator, to learn which work."""


class ImportLibraries(msgspec.Struct, tag=True, frozen=True):
    """Import what a workload needs, so that the time does not count against a dry run's limit."""

    workload: EncodedWorkload


class Subject(msgspec.Struct, frozen=True):
    """What a question is about. All of it goes into the cache key."""

    workload: EncodedWorkload
    device: Device
    """Without its free memory, index and UUID, which change no result."""
    capacity: int | None
    torch_settings: dict[str, bool | str]


class _Question(msgspec.Struct, tag=True, frozen=True):
    subject: Subject


class Simulate(_Question, frozen=True):
    """Dry-run on meta tensors."""

    defers: bool
    """Stop where a card would run different code, since a better engine can take it."""
    skewed: bool = False
    """Under expert parallelism, send as many tokens to one rank as can go there."""


class RunVirtually(_Question, frozen=True):
    """Dry-run on virtual cards."""

    cards: int


class Measure(_Question, frozen=True):
    """Dry-run on the device itself."""


class ProfileModel(_Question, frozen=True):
    """Build the model without weights, and describe it."""


class CheckSafety(_Question, frozen=True):
    """Find out whether a smaller batch or checkpointing would change what the step computes."""


class PredictBatch(_Question, frozen=True):
    """Estimate the largest batch that needs at most ``budget`` bytes, from one trace."""

    budget: int


class DatasetLength(_Question, frozen=True):
    """Work out the number of tokens that ``seq_len="p95"`` or ``"max"`` stands for."""


Question = (
    Simulate | RunVirtually | Measure | ProfileModel | CheckSafety | PredictBatch | DatasetLength
)


class Conditions(msgspec.Struct, frozen=True):
    """The state of the machine as a question is asked. None of it goes into the cache key."""

    device: Device
    others_bytes: int | None = None
    """What other programs hold on the card, if the driver tells."""
    own_bytes: int = 0
    """What the contexts of this run's processes take on the card."""


class Ask(msgspec.Struct, tag=True, frozen=True):
    """Answer a question about a workload."""

    question: Question
    conditions: Conditions
    free_ram: int
    trace_scope: str
    """Questions with the same scope may share one trace among cards."""


Request = Inspect | ImportLibraries | Ask


class Envelope(msgspec.Struct, frozen=True):
    """A request, with the environment, folder and import path that the asking process has."""

    request: Request
    environ: dict[str, str]
    folder: str
    import_path: list[str]


class Inspected(msgspec.Struct, tag=True, frozen=True):
    """The reply to ``Inspect``."""

    accelerators: Accelerators


class Imported(msgspec.Struct, tag=True, frozen=True):
    """The reply to ``ImportLibraries``."""


class Answer(msgspec.Struct, tag=True, frozen=True):
    """The reply to ``Ask``."""

    result: Result
    dependencies: dict[str, str | None] = {}
    keyed: bool = True
    """``dependencies`` has all that the dry run read, so the result may be stored."""
    spent: bool = False
    """The dry run left something that would change the next, so the worker has to be replaced."""


_Message = TypeVar("_Message", bound=msgspec.Struct)


def encode(message: msgspec.Struct) -> bytes:
    """Return a message as JSON.

    ``json`` writes it, since msgspec's encoder drops a config's infinities, and refuses the
    surrogates that a path may hold.
    """
    return json.dumps(msgspec.to_builtins(message)).encode()


def decode(line: bytes, kind: type[_Message]) -> _Message:
    """Return the message that ``encode`` made this line from."""
    return msgspec.convert(json.loads(line), kind)


def engine_of(question: Question) -> str:
    """Return the engine that answers a question. On virtual cards, no run on a card is real."""
    if isinstance(question, Measure):
        on_card = question.subject.device.kind == "cuda"
        return VIRTUAL if on_card and on_virtual_cards() else DEVICE
    return VIRTUAL if isinstance(question, RunVirtually) else META


def unanswered(question: Question, message: str) -> Result:
    """Return the result of a dry run that was lost for a cause that may pass."""
    engine = engine_of(question)
    return Result(
        outcome=Outcome.UNKNOWN,
        source=source_of(engine),
        engine=engine,
        message=message,
        transient=True,
    )
