"""A test's marks as data, for the parent of a plan of bodies, which imports no test."""

from __future__ import annotations

from collections.abc import Callable

import pytest
from msgspec.structs import replace

from ..._core.errors import InvalidInput
from ..._core.fields import is_config
from ..._core.protocol import Marks
from ..._core.workload import Workload, changes, from_fields
from .marker import ParsedMarks, expects_failure, reachable_fields, read_marks, takes_fit, variant

_UNMARKED = ParsedMarks(Workload(), {})


def describe_marks(item: pytest.Item) -> Marks:
    """In the child: return what the parent needs to know of a test, marked or not."""
    try:
        marks = read_marks(item) or _UNMARKED
    except InvalidInput as error:
        return Marks(mistake=str(error))
    given, described = changes(_UNMARKED.workload, marks.workload), marks.workload.describe()
    return replace(
        limits_on_healing(item, marks),
        fields={name: described[name] for name in given},
        code=[name for name, value in given.items() if callable(value) or is_config(value)],
        bindings=dict(marks.bindings),
        notes=list(marks.notes),
        variant=variant(item, marks),
    )


def limits_on_healing(item: pytest.Item, marks: ParsedMarks) -> Marks:
    """Return only what the test itself says on how it can be healed."""
    reachable = list(reachable_fields(item, marks))
    return Marks(
        takes_fit=takes_fit(item), reachable=reachable, expects_failure=expects_failure(item)
    )


def parse_marks(marks: Marks) -> ParsedMarks:
    """In the parent: return the marks, with a name in the place of each function or config."""
    names = {field: _named(str(marks.fields[field])) for field in marks.code}
    workload = from_fields({**marks.fields, **names, "body": True})
    return ParsedMarks(workload, marks.bindings, tuple(marks.notes))


def _named(name: str) -> Callable[[], None]:
    def stand_in() -> None:
        """Only the child calls what this stands for."""

    stand_in.__qualname__ = name
    return stand_in
