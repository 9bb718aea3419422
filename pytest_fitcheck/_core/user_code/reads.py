"""Listing the values in memory that a mark's functions can reach by name.

The worker imports those functions again, so it may see other values than the test will: conftest.py
may have patched a constant. Comparing this list between the two processes shows that.
"""

from __future__ import annotations

import contextlib
import dataclasses
import dis
import enum
import functools
import hashlib
import json
import math
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

from ..fields import is_config
from ..project import is_users_module

MAIN_IN_WORKER = "__fitcheck_main__"
"""The name under which the worker imports a script, so that its main block does not run."""

_MAX_TEXT, _MAX_SIZES = 10_000, 4
_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_WRAPPED_BY = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    MethodType: ("__func__", "__self__"),
    property: ("fget",),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
}


class Place(NamedTuple):
    """Where a value is. The functions of the mark itself are in a module with no name."""

    module: str
    file: str
    """Empty for a library, which is imported by its name."""
    steps: tuple[str, ...]
    """Each is ``.`` and an attribute, ``[`` and a key's repr, or ``<`` and a cell's index."""

    def then(self, step: str) -> Place:
        return Place(self.module, self.file, (*self.steps, step))

    @property
    def names(self) -> list[str]:
        """The module's own name, and the name or key of each step."""
        return [self.module.rpartition(".")[2], *(step[1:].strip("'") for step in self.steps)]


class Value(NamedTuple):
    """A description that is the same in two processes if the values act alike."""

    kind: str
    text: str = ""


class Names(NamedTuple):
    """The names in a function's code and in the functions within it, from ``names_in``."""

    globals: tuple[str, ...]
    imports: tuple[str, ...]
    attributes: tuple[str, ...]
    strings: tuple[str, ...]
    assigned: tuple[str, ...]
    """The attributes and globals that it sets, and ``[]`` if it sets an item."""


@dataclasses.dataclass
class Reads:
    """What ``list_reads`` found."""

    values: dict[Place, Value] = dataclasses.field(default_factory=dict)
    """A container comes before what it holds."""
    libraries: set[str] = dataclasses.field(default_factory=set)
    """The top-level packages outside the project that the functions use."""
    names: list[Names] = dataclasses.field(default_factory=list)


def list_reads(functions: Mapping[str, object]) -> Reads:
    """Return what these functions of a mark, and the project's functions that they call, reach."""
    return _Walk(functions).run()


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Return the names that some code uses. Leave out those of pytest's assertion rewriting."""
    found: dict[str, dict[str, None]] = {field: {} for field in Names._fields}
    for instruction in dis.get_instructions(code):
        name, operation = instruction.argval, instruction.opname
        if isinstance(name, CodeType):
            for field, names in names_in(name)._asdict().items():
                found[field].update(dict.fromkeys(names))
        elif isinstance(name, tuple):  # the names of keyword arguments, for one
            found["strings"].update(dict.fromkeys(n for n in name if isinstance(n, str)))
        elif operation == "KW_NAMES":
            found["strings"].update(dict.fromkeys(code.co_consts[instruction.arg or 0]))
        elif operation in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            found["assigned"]["[]"] = None
        elif isinstance(name, str) and not name.startswith("@"):
            if operation in ("STORE_ATTR", "STORE_GLOBAL"):
                found["assigned"][name] = None
            if operation.endswith(("_GLOBAL", "LOAD_NAME")):
                found["globals"][name] = None
            elif operation == "IMPORT_NAME":
                found["imports"][name] = None
            elif operation.endswith(("_ATTR", "_METHOD", "IMPORT_FROM")):
                found["attributes"][name] = None
            elif operation == "LOAD_CONST":
                found["strings"][name] = None
    return Names(*(tuple(found[field]) for field in Names._fields))


def describe(value: object) -> Value:
    """Return a value's description, without those of the values that it holds."""
    kind = type(value)
    if _is_literal(value):
        text = _literal_text(value)
        if len(text) > _MAX_TEXT:
            return Value("other", hashlib.sha256(ascii(text).encode()).hexdigest())
        return Value("literal", text)
    if isinstance(value, FunctionType) and is_users_module(value.__globals__):
        code, home = value.__code__, _home(value.__globals__)
        return Value("function", json.dumps([*home[:2], code.co_name, code.co_firstlineno]))
    if isinstance(value, PurePath):
        return Value("path", str(value))
    if kind.__module__ == "torch" and kind.__name__ in ("dtype", "device"):
        return Value(kind.__name__, str(value).removeprefix("torch."))
    if hasattr(kind, "cache_clear"):
        return Value("cached")
    if (entries := entries_of(value)) is not None:
        return Value("entries", json.dumps([kind.__qualname__, sorted(map(repr, entries))]))
    return Value("other", _summary(value))


def entries_of(value: object) -> dict[object, object] | None:
    """Return the live dict behind a dict with plain keys or an object of settings, or ``None``."""
    kind = type(value)
    if isinstance(value, dict):
        return value if all(map(_is_literal, value)) else None
    if isinstance(value, type | enum.Enum) or _is_a(value, "Module", "Tensor"):
        return None
    holds_settings = is_config(value) or kind.__name__ in ("SimpleNamespace", "Namespace")
    if holds_settings or dataclasses.is_dataclass(kind) or _is_users_class(kind):
        return getattr(value, "__dict__", None)
    return None


class _Walk:
    """Visits values breadth first, and goes into each object once."""

    def __init__(self, functions: Mapping[str, object]) -> None:
        self._reads = Reads()
        self._seen: dict[int, object] = {}
        self._queue = deque((Place("", "", (f"[{k!r}",)), v) for k, v in functions.items())

    def run(self) -> Reads:
        while self._queue:
            place, value = self._queue.popleft()
            if place in self._reads.values:
                continue
            description = self._reads.values[place] = describe(value)
            if description.kind != "literal" and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._queue += ((place.then(step), part) for step, part in _parts(value))
                self._note_use(value)
        return self._reads

    def _note_use(self, value: object) -> None:
        if isinstance(value, FunctionType) and is_users_module(value.__globals__):
            self._follow_names(value)
        elif isinstance(value, FunctionType) and "registry" in vars(value):  # singledispatch
            for overload in filter(_is_patch, vars(value)["registry"].values()):
                self._follow_names(overload)
        elif not isinstance(value, ModuleType):
            owner = value if isinstance(value, type) or _is_routine(value) else type(value)
            self._note_library(str(getattr(owner, "__module__", None) or "builtins"))

    def _follow_names(self, function: FunctionType) -> None:
        names, namespace = names_in(function.__code__), function.__globals__
        self._reads.names.append(names)
        reached = {name: namespace[name] for name in names.globals if name in namespace}
        home = _home(namespace)
        self._queue += ((home.then(f".{name}"), value) for name, value in reached.items())
        package = namespace.get("__package__")
        imported = [*names.imports, *(f"{package}.{name}".rstrip(".") for name in names.imports)]
        for name in filter(None, names.imports):
            if f"{package}.{name}" not in sys.modules:
                self._note_library(name)
        cells = [value for step, value in _parts(function) if step.startswith("<")]
        wanted = (*names.attributes, *filter(str.isidentifier, names.strings))
        visited: set[int] = set()
        for value in (*reached.values(), *cells, *map(sys.modules.get, imported)):
            if isinstance(value, ModuleType):
                self._follow_attributes(_home(vars(value)), value, wanted, visited)
            elif isinstance(value, type) and not _is_users_class(value):
                place = Place(value.__module__, "", (f".{value.__name__}",))
                self._follow_attributes(place, value, wanted, visited)

    def _follow_attributes(
        self, place: Place, owner: object, wanted: tuple[str, ...], visited: set[int]
    ) -> None:
        """Take a project's attributes as they are, and of a library's only what users patch."""
        if id(owner) in visited:
            return
        visited.add(id(owner))
        if not place.steps:
            self._note_library(place.module)
        namespace = vars(owner)
        for name in (name for name in wanted if name in namespace):
            value = namespace[name]
            constant = name.isupper() and _is_literal(value) and not _is_standard(place.module)
            if place.file or constant or _is_patch(value):
                self._queue.append((place.then(f".{name}"), value))
            if isinstance(value, ModuleType):
                self._follow_attributes(_home(vars(value)), value, wanted, visited)
            elif isinstance(value, type) and not place.file:
                self._follow_attributes(place.then(f".{name}"), value, wanted, visited)

    def _note_library(self, module: str) -> None:
        if not is_users_module(getattr(sys.modules.get(module), "__dict__", {})):
            self._reads.libraries.add(module.partition(".")[0])


def _parts(value: object) -> Iterator[tuple[str, object]]:
    """Yield the step to each value that this one holds, and that value."""
    if (entries := entries_of(value)) is not None:
        for key, entry in list(entries.items()):
            yield f"[{key!r}" if entries is value else f".{key}", entry
    elif isinstance(value, list | tuple):
        yield from ((f"[{index}", item) for index, item in enumerate(value))
    elif isinstance(value, type):
        if _is_users_class(value):
            yield from ((f".{name}", vars(value)[name]) for name in _own_names(value))
            yield ".__bases__", value.__bases__
    elif isinstance(value, FunctionType) and is_users_module(value.__globals__):
        yield from ((f".{n}", getattr(value, n)) for n in ("__defaults__", "__kwdefaults__"))
        yield from ((f".{name}", entry) for name, entry in vars(value).items())
        for index, cell in enumerate(value.__closure__ or ()):
            with contextlib.suppress(ValueError):  # it is empty
                yield f"<{index}", cell.cell_contents
    elif type(value) in _WRAPPED_BY:
        yield from ((f".{name}", getattr(value, name)) for name in _WRAPPED_BY[type(value)])
    elif callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):
        yield ".__wrapped__", vars(value)["__wrapped__"]
    if _is_users_class(type(value)):
        yield ".__class__", type(value)


def _summary(value: object) -> str:
    """Describe what the worker cannot make anew: by its type, and by its sizes if it has any."""
    name = type(value).__qualname__
    if isinstance(value, type):
        return f"{value.__qualname__} {_own_names(value) if _is_users_class(value) else ''}"
    if isinstance(value, enum.Enum):
        return f"{name}.{value.name}"
    if isinstance(value, list | tuple | dict | set):
        return f"{name} {len(value)}"
    if _is_a(value, "Tensor", "ndarray"):
        facts = [str(getattr(value, fact, "")) for fact in ("shape", "dtype", "is_meta")]
        # A few integers may be sizes. Other values may be random, and differ harmlessly.
        few = math.prod(getattr(value, "shape", ())) <= _MAX_SIZES and "int" in facts[1]
        readable = few and str(getattr(value, "device", "cpu")) == "cpu"
        return f"{facts} {getattr(value, 'tolist')() if readable else ''}"  # noqa: B009
    if _is_a(value, "Module") and (parameters := getattr(value, "parameters", None)):
        return f"{name} {[_summary(parameter) for parameter in parameters()]}"
    return "function" if _is_routine(value) else name


def _own_names(cls: type) -> list[str]:
    """Return a class's attribute names, less those that Python and pytest add as it is used."""
    return [
        name
        for name, value in vars(cls).items()
        if _is_routine(value) or not (name.startswith(("__", "_abc_")) or name == "pytestmark")
    ]


def _home(namespace: Mapping[str, object]) -> Place:
    name = str(namespace.get("__name__")).replace(MAIN_IN_WORKER, "__main__")
    return Place(
        name, _resolved(str(namespace["__file__"])) if is_users_module(namespace) else "", ()
    )


@functools.cache
def _resolved(file: str) -> str:
    return str(Path(file).resolve())


def _is_literal(value: object, depth: int = 8) -> bool:
    if type(value) in _SCALARS:
        return True
    if depth and type(value) in (tuple, list, set, dict):
        assert isinstance(value, tuple | list | set | dict)
        items = value.items() if isinstance(value, dict) else value
        return all(_is_literal(item, depth - 1) for item in items)
    return False


def _literal_text(value: object) -> str:
    """Return a literal's repr, with a set sorted, since its order differs between processes."""
    if isinstance(value, set) and value:
        return f"{{{', '.join(sorted(map(repr, value)))}}}"
    return repr(value)


def _is_patch(value: object) -> bool:
    if isinstance(value, classmethod | staticmethod):
        value = value.__func__
    if isinstance(value, FunctionType):
        return is_users_module(value.__globals__)
    return _is_users_class(value) if isinstance(value, type) else _is_a(value, "NonCallableMock")


def _is_users_class(cls: type) -> bool:
    return is_users_module(getattr(sys.modules.get(cls.__module__), "__dict__", {}))


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def _is_routine(value: object) -> bool:
    return isinstance(value, FunctionType | type(len))


def _is_a(value: object, *names: str) -> bool:
    """Return whether a value's class or a base has one of these names. No library is imported."""
    return any(base.__name__ in names for base in type(value).__mro__)
