"""Importing the user's functions in the worker, so that they act as they will in the test."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import sys
from collections.abc import Iterator, Mapping

import torch

from .._core.errors import Undecidable, one_line
from .._core.project import is_users_module
from .._core.user_code.encoding import EncodedWorkload, decode_workload, import_functions
from .._core.user_code.reads import Place, Reads, Value, list_reads
from .._core.workload import Workload
from .restoring import describe_at, differing, restore
from .simulator.presence import cuda_present

_imported_with_cuda: set[bool | None] = set()
"""The answer that modules got if they asked for a GPU while they were imported."""
_CARD = re.compile(r"'?cuda(:\d+)?'?")


@dataclasses.dataclass
class UserCode:
    """What ``imported`` yields. Its last two fields are known once that context has ended."""

    workload: Workload
    reads: Reads = dataclasses.field(default_factory=Reads)
    left_state: bool = False
    """The dry run changed something that cannot be set back, so the worker has to be replaced."""


@contextlib.contextmanager
def imported(encoded: EncodedWorkload, *, cuda: bool | None, local: bool) -> Iterator[UserCode]:
    """Import a workload's functions, give them the test's values, and set those back afterwards.

    ``cuda`` is what the user's modules are told if they ask for a GPU; ``None`` is the truth.
    ``local`` says that the test's own process is told the same. Raise ``Undecidable`` if the
    functions cannot be imported, or would run other code than the test will.
    """
    wanted = dict(encoded.reads)
    functions = _import(encoded, cuda)
    if not encoded.has_user_code:
        yield UserCode(decode_workload(encoded, functions))
        return
    with _answering(cuda):
        patched = _patched(wanted, functions)
    if patched and _imported_with_cuda - {False} and not local:
        # A value may differ because the target has a card, so compare without one.
        with _answering(False):
            patched = _patched(wanted, _import(encoded, False))
        functions = _import(encoded, cuda)
    own = list_reads(functions).values
    modules, modes = {"", *sys.modules}, _modes()
    wrong = restore(patched, functions)
    if wrong:
        restore(own, functions)
        name = ".".join(filter(None, wrong[0].names))
        raise Undecidable(
            f"{name} is not what importing its module gives, so a dry run would run other code "
            "than the test",
            transient=True,
        )
    code = UserCode(decode_workload(encoded, functions))
    yield code
    code.reads = list_reads(functions)
    restore(own, functions)
    after = list_reads(functions).values.items()
    changed = any(own.get(place) != value for place, value in after if place.module in modules)
    code.left_state = changed or _modes() != modes


def _import(encoded: EncodedWorkload, cuda: bool | None) -> dict[str, object]:
    """Import a workload's functions, afresh if their modules got another answer about a GPU.

    A line such as ``DEVICE = "cuda" if torch.cuda.is_available() else "cpu"`` runs only at import.
    """
    if encoded.has_user_code and _imported_with_cuda - {cuda}:
        _imported_with_cuda.clear()
        for name, module in list(sys.modules.items()):
            namespace = getattr(module, "__dict__", {})
            if is_users_module(namespace) and namespace["__file__"].endswith(".py"):
                del sys.modules[name]
    if encoded.has_user_code:
        from .._core.user_code import mark_decorator

        mark_decorator.install()
    try:
        with _answering(cuda):
            return import_functions(encoded)
    except BaseException as error:  # pytest's skip is not an Exception
        message = f"the worker could not import what the mark names: {one_line(error)}"
        raise Undecidable(message, transient=True) from error


@contextlib.contextmanager
def _answering(cuda: bool | None) -> Iterator[None]:
    with cuda_present(cuda) as askers:
        try:
            yield
        finally:
            _imported_with_cuda.update([cuda] if askers else [])


def _patched(wanted: Mapping[Place, Value], functions: dict[str, object]) -> dict[Place, Value]:
    """Return the wanted values that differ here, each with all that it holds.

    Where the worker has a card's name for the test's ``"cpu"``, a library has seen the card.
    """
    places = {
        place
        for place in differing(wanted, functions)
        if wanted[place].text.strip("'") != "cpu"
        or not _CARD.fullmatch((describe_at(place, functions) or wanted[place]).text)
    }
    return {
        place: value
        for place, value in wanted.items()
        if any(
            place._replace(steps=place.steps[: length + 1]) in places
            for length in range(len(place.steps))
        )
    }


def _modes() -> tuple[object, ...]:
    return torch.get_default_device(), torch.is_autocast_enabled(), torch.is_anomaly_enabled()
