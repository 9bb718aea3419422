"""Giving the worker's copy of the user's code the values that a list of reads describes."""

from __future__ import annotations

import ast
import contextlib
import importlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType

import torch

from .._core.user_code.encoding import import_file
from .._core.user_code.reads import Place, Value, describe, entries_of


def differing(wanted: Mapping[Place, Value], functions: dict[str, object]) -> list[Place]:
    """Return the places that hold something else than is wanted, or nothing."""
    return [place for place, value in wanted.items() if describe_at(place, functions) != value]


def restore(wanted: Mapping[Place, Value], functions: dict[str, object]) -> list[Place]:
    """Set each place that differs, and return those that could not be set."""
    for place, value in wanted.items():
        with contextlib.suppress(Exception):  # it then still differs
            if value.kind == "cached":  # it would hand one dry run the model of another
                getattr(_value_at(place, functions), "cache_clear")()  # noqa: B009
            elif describe_at(place, functions) != value:
                _set(place, value, functions)
    return differing(wanted, functions)


def describe_at(place: Place, functions: dict[str, object]) -> Value | None:
    """Return the description of what a place holds, or ``None`` if there is no such place."""
    try:
        return describe(_value_at(place, functions))
    except Exception:
        return None


def _value_at(place: Place, functions: dict[str, object]) -> object:
    found: object = functions
    if place.file:
        found = import_file(place.module, Path(place.file))
    elif place.module:
        found = importlib.import_module(place.module)
    for step in place.steps:
        name = step[1:]
        if step[0] == "[":
            found = getattr(found, "__getitem__")(ast.literal_eval(name))  # noqa: B009
        elif step[0] == "<":
            found = getattr(found, "__closure__")[int(name)].cell_contents  # noqa: B009
        elif name in getattr(found, "__dict__", ()):
            found = vars(found)[name]
        else:
            found = getattr(found, name)
    return found


def _set(place: Place, value: Value, functions: dict[str, object]) -> None:
    if value.kind == "entries":  # the entries that are missing have places of their own
        entries = entries_of(_value_at(place, functions)) or {}
        kept = set(json.loads(value.text)[1])
        for key in [key for key in entries if repr(key) not in kept]:
            del entries[key]
        return
    *path, step = place.steps
    owner = _value_at(place._replace(steps=tuple(path)), functions)
    made, name = _MAKERS[value.kind](value.text), step[1:]
    if step[0] == "[":
        getattr(owner, "__setitem__")(ast.literal_eval(name), made)  # noqa: B009
    elif step[0] == "<":
        getattr(owner, "__closure__")[int(name)].cell_contents = made  # noqa: B009
    elif entries_of(owner) is not None:  # it may be frozen
        vars(owner)[name] = made
    else:
        setattr(owner, name, made)


def _function(text: str) -> FunctionType:
    """Make the function that starts on a line, even if a later one has taken its name."""
    module, file, name, line = json.loads(text)
    codes = _codes_in(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True))
    (code,) = [code for code in codes if (code.co_name, code.co_firstlineno) == (name, line)]
    return FunctionType(code, vars(import_file(module, Path(file))))


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes_in(constant)


_MAKERS: dict[str, Callable[[str], object]] = {
    "literal": ast.literal_eval,
    "path": Path,
    "dtype": lambda name: getattr(torch, name),
    "device": torch.device,
    "function": _function,
}
