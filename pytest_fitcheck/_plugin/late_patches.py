"""Noticing that a fixture or a test sets what its mark's functions read.

A dry run comes before any fixture, so it would run other code than the test.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FunctionType

import pytest

from .._core.project import is_users_module
from .._core.workload import Workload
from .._probe.reads import Names, Reads, list_reads, names_in
from .._probe.wire import functions_of

_PATCHERS = {"setattr", "delattr", "setitem", "patch", "update", "setenv", "delenv"}
_ENVIRONMENT = {"environ", "getenv", "setenv", "delenv"}


def changed_by_setup(item: pytest.Item, workload: Workload) -> str | None:
    """Return a sentence on the first such change that the code shows, or ``None``."""
    functions = functions_of(workload)
    reads = list_reads(functions)
    for title, names in _setup_code(item) if functions else ():
        if name := _first_overlap(names, reads):
            return f"{title} sets {name}, which the mark's functions read, after any dry run"
    return None


def _setup_code(item: pytest.Item) -> Iterator[tuple[str, Names]]:
    """Yield the names in each of the test's own fixtures, in the test, and in its mock.patch."""
    fixtures = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    owners = {f"the fixture {name}": defined[-1].func for name, defined in fixtures.items()}
    cls, module = getattr(item, "cls", None), getattr(item, "module", None)
    for name in ("setUp", "setUpClass", "setup_method", "setup_class", "setup_module"):
        owners[name] = getattr(cls, name, None) or getattr(module, name, None)
    for title, owner in (owners | {"the test": getattr(item, "function", None)}).items():
        function = getattr(owner, "__func__", owner)
        function = function and inspect.unwrap(function)
        if isinstance(function, FunctionType) and is_users_module(function.__globals__):
            yield title, names_in(function.__code__)
        for patch in getattr(owner, "patchings", ()):
            yield title, Names(("__name__",), (), (), (), (patch.attribute,))


def _first_overlap(names: Names, reads: Reads) -> str | None:
    used = {*names.globals, *names.imports, *names.attributes}
    quoted = {part for text in names.strings for part in text.split(".")}
    patched = quoted if used & _PATCHERS or "[]" in names.assigned else set()
    for place in reads.values:
        *_, owner, name = place.names
        names_owner = owner in used | quoted or "__name__" in used
        if place.module and (
            (name in {*patched, *names.assigned} and names_owner)
            or (name in names.assigned and name in names.globals)
        ):
            return f"{owner}.{name}"
    readers = [read for read in reads.names if _ENVIRONMENT & {*read.attributes, *read.globals}]
    variables = (text for read in readers for text in read.strings if text.isupper())
    return next((name for name in variables if name in patched and used & _ENVIRONMENT), None)
