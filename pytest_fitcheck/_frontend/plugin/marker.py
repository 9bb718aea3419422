"""Reading a test's marks and parameters into a workload."""

from __future__ import annotations

import os
import reprlib
import sys
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import pytest

from ..._core.errors import InvalidInput, unknown_name
from ..._core.fields import (
    FLOATS,
    HEALABLE,
    MIXED,
    PARSERS,
    TORCH_DTYPES,
    is_torch_dtype,
    precision_name,
)
from ..._core.workload import DEFAULTS, Workload, arithmetic, from_fields

_USUAL_NAMES = {
    "model": ("model", "model_id", "model_name"),
    "precision": ("precision", "dtype"),
    "batch_size": ("batch_size",),
    "seq_len": ("seq_len",),
}


@dataclass(frozen=True)
class ParsedMarks:
    """What a test's marks and parameters ask for. ``read_marks`` makes it."""

    workload: Workload
    bindings: Mapping[str, str]
    """The parametrized argument that supplies each of these fields."""
    notes: tuple[str, ...] = ()


def read_marks(item: pytest.Item) -> ParsedMarks | None:
    """Merge a test's marks and parameters into one workload, in which the closest mark wins.

    Return ``None`` for an unmarked test. Raise ``InvalidInput`` for a mistake in a mark.
    """
    marks = list(_closest_first(item))
    if not marks:
        return None
    fields: dict[str, object] = {}
    links: dict[str, str | None] = {}
    for mark in reversed(marks):
        given = _fields_of(mark)
        named = _links_of(given.pop("params", {}))
        fields = {k: v for k, v in fields.items() if named.get(k) is None} | given
        links = {k: v for k, v in links.items() if k not in given} | named

    arguments = _arguments(item)
    bindings, notes = {}, []
    for field in (*_USUAL_NAMES, *links):
        name = links[field] if field in links else _usual_name(field, arguments)
        if name is not None and field not in fields:
            try:
                fields[field] = _bound_value(field, name, arguments)
                bindings[field] = name
            except InvalidInput:
                if field in ("model", *links) or fields.get("model") is not None:
                    raise
                notes.append(f"the argument {name!r} is no {field} that fitcheck knows; ignored")
        elif name in arguments and field not in bindings:
            notes.append(f"a mark sets {field}, so the argument {name!r} is not what was checked")
    model = fields.get("model")
    if isinstance(model, str | Path) and model and os.getcwd() != str(item.config.rootpath):  # noqa: PTH109
        folder = item.config.rootpath / model
        fields["model"] = folder if folder.exists() else model
    if isinstance(dataset := fields.get("dataset"), str | Path):
        if not isinstance(fields.get("seq_len"), str) and "inputs" not in fields:
            notes.append('the dataset plays no part unless seq_len is "p95" or "max"')
        fields["dataset"] = item.config.rootpath / Path(dataset).expanduser()
    return ParsedMarks(from_fields(fields), bindings, tuple(notes))


def wide_fields(item: pytest.Item, marks: ParsedMarks) -> set[str]:
    """Return the fields whose parameter other tests share, which cannot change for this one."""
    scopes = getattr(getattr(item, "callspec", None), "_arg2scope", {})
    wide = {name for name, scope in scopes.items() if scope.value != "function"}
    return {field for field, name in marks.bindings.items() if name in wide}


def takes_fit(item: pytest.Item) -> bool:
    """Return whether a test takes the ``fit`` fixture."""
    return "fit" in getattr(item, "fixturenames", ())


def reachable_fields(item: pytest.Item, marks: ParsedMarks) -> frozenset[str]:
    """Return the fields whose healed value a test would see, through its arguments or ``fit``."""
    wide = wide_fields(item, marks)
    if "grad_accum" in wide:
        wide.add("batch_size")
    return frozenset(HEALABLE if takes_fit(item) else marks.bindings) - wide


def expects_failure(item: pytest.Item) -> bool:
    """Return whether a test is marked ``xfail``, or with unittest's ``expectedFailure``."""
    owners = (getattr(item, "cls", None), getattr(item, "obj", None))
    by_unittest = any(getattr(owner, "__unittest_expecting_failure__", False) for owner in owners)
    return by_unittest or item.get_closest_marker("xfail") is not None


def variant(item: pytest.Item, marks: ParsedMarks) -> str:
    """Return a digest of the arguments that supply no field."""
    bound = set(marks.bindings.values())
    others = [reprlib.repr(value) for name, value in _arguments(item).items() if name not in bound]
    return f"{zlib.crc32(repr(others).encode('utf-8', 'replace')):x}"


def pass_to_arguments(
    item: pytest.Item, marks: ParsedMarks, effective: Workload, fields: Collection[str]
) -> set[str]:
    """Give healed values to the arguments that they came from, and return the fields so given."""
    arguments, arrived = _arguments(item), set()
    for field in marks.bindings.keys() & set(fields):
        name, value = marks.bindings[field], getattr(effective, field)
        old = arguments[name]
        if is_torch_dtype(old) or (field == "precision" and old in TORCH_DTYPES.values()):
            spelt = TORCH_DTYPES[arithmetic(effective) or "fp32"]
            arguments[name] = getattr(sys.modules["torch"], spelt) if is_torch_dtype(old) else spelt
            if value not in FLOATS:
                continue  # a dtype cannot say "quantized"
        else:
            arguments[name] = list(value) if isinstance(value, tuple) else value
        arrived.add(field)
    return arrived


def _closest_first(item: pytest.Item) -> Iterator[pytest.Mark]:
    """Return a test's ``fits`` marks, closest first.

    pytest's own order puts a ``pytest.param``'s after its function's, and a base class's first.
    """
    closest = list(getattr(getattr(item, "callspec", None), "marks", ()))
    for node in reversed(item.listchain()):
        if isinstance(node, pytest.Class):
            declared = [vars(cls).get("pytestmark", []) for cls in node.obj.__mro__]
            closest += [
                m for ms in declared for m in (ms if isinstance(ms, list | tuple) else [ms])
            ]
        closest += node.own_markers
    marks = (getattr(mark, "mark", mark) for mark in closest)
    return iter({id(mark): mark for mark in marks if mark.name == "fits"}.values())


def _fields_of(mark: pytest.Mark) -> dict[str, object]:
    if len(mark.args) > 1 or (mark.args and "model" in mark.kwargs):
        raise InvalidInput("only the model may be given by position; name the other fields")
    return {**dict(zip(["model"], mark.args, strict=False)), **mark.kwargs}


def _links_of(params: object) -> dict[str, str | None]:
    if not isinstance(params, Mapping) or not all(
        isinstance(v, str | None) for v in params.values()
    ):
        raise InvalidInput(
            'params must map fields to argument names, as in params={"mode": "phase"}'
        )
    for field in params:
        if field not in DEFAULTS:
            raise unknown_name("field in params", field, DEFAULTS)
    return dict(params)


def _arguments(item: pytest.Item) -> dict[str, object]:
    arguments: dict[str, object] = getattr(getattr(item, "callspec", None), "params", {})
    return arguments


def _usual_name(field: str, arguments: Mapping[str, object]) -> str | None:
    names = (name for name in _USUAL_NAMES[field] if name in arguments)
    return next((name for name in names if name != "dtype" or _is_floating(arguments[name])), None)


def _is_floating(value: object) -> bool:
    if is_torch_dtype(value):
        return bool(getattr(value, "is_floating_point", False))
    return isinstance(value, str) and precision_name(value) in (*FLOATS, *MIXED)


def _bound_value(field: str, name: str, arguments: Mapping[str, object]) -> object:
    if name not in arguments:
        if not arguments:
            raise InvalidInput(
                f"params binds {field} to {name!r}, but the test is not parametrized"
            )
        raise InvalidInput(
            f"params binds {field} to an {unknown_name('argument', name, arguments)}"
        )
    value = arguments[name]
    try:
        if value is not None:
            PARSERS[field](field, value)
    except InvalidInput as error:
        source = f'it comes from the argument {name!r}; params={{"{field}": None}} unbinds that'
        raise InvalidInput(f"{error} ({source})") from None
    return value
