"""Noticing that a fixture or a test sets what its mark's functions read.

A dry run comes before any fixture, so it would run other code than the test.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import FunctionType

import pytest

from ..._core.project import is_users_module
from ..._core.user_code.encoding import functions_of
from ..._core.user_code.reads import Names, Reads, list_reads, names_in
from ..._core.workload import Workload

_PATCHERS = {"setattr", "delattr", "patch", "setenv", "delenv", "setitem", "update"}
_MUTATORS = {"[]", "setitem", "delitem", "update", "append", "extend", "insert", "pop", "clear"}
_READS_VARIABLES = {"environ", "getenv"}
_READS_FILES = {"open", "read_text", "read_bytes", "load", "load_file", "exists", "glob"}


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
            patched = (patch, *patch.additional_patchers)
            yield title, Names(("__name__",), (), (), (), tuple(each.attribute for each in patched))
        for cell in getattr(owner, "__closure__", None) or ():
            mock = sys.modules.get("unittest.mock")  # importing it would bring asyncio along
            if mock and type(patch := cell.cell_contents) is mock.patch.dict:
                how = ("setenv", "setitem", "__name__")
                yield title, Names(how, (), (), tuple(map(str, patch.values)), ())


def _first_overlap(names: Names, reads: Reads) -> str | None:
    """Return what this code sets of the things that the functions read, or ``None``."""
    used = {*names.globals, *names.imports, *names.attributes, *names.assigned}
    quoted = {part for text in names.strings for part in text.split(".")}
    patched = {*names.assigned, *(quoted if used & {"[]", *_PATCHERS} else ())}
    for place, value in reads.values.items():
        *_, owner, name = place.names
        names_owner = owner in used | quoted or "__name__" in used
        replaces = name in patched and (names_owner or name in names.globals)
        holds = value.kind == "entries" or (value.kind == "literal" and value.text[0] in "{[")
        named = name in used or ("__name__" in used and any(repr(k) in value.text for k in quoted))
        if place.module and (replaces or (holds and named and used & _MUTATORS)):
            return f"{owner}.{name}"
    read = {name for each in reads.names for name in (*each.attributes, *each.globals)}
    if "chdir" in used and read & _READS_FILES:
        return "the current folder"
    sets_variables = used & {"setenv", "delenv"} or (
        "environ" in used and used & {*_MUTATORS, "dict"}
    )
    if not (sets_variables and read & _READS_VARIABLES):
        return None
    variables = set(filter(str.isupper, quoted))
    texts = [text for each in reads.names for text in each.strings]
    texts += [value.text.strip("'") for value in reads.values.values()]
    return next(filter(variables.__contains__, texts), None) if variables else "the environment"
