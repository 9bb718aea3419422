"""Telling which tests depend on a fact of the card that was asked for while they were collected.

Suites ask in a few tests' skip marks. If that counted for all, no pass could serve another card.
"""

from __future__ import annotations

import ast
import dis
import functools
import gc
import inspect
import linecache
import re
import sys
from collections import defaultdict
from collections.abc import Hashable, Iterable
from types import CodeType, FrameType
from typing import TypeAlias

import pytest

from .._core.project import PACKAGE
from .._core.user_code.digests import statements_in

_Memo: TypeAlias = "functools._lru_cache_wrapper[object]"
_Definition: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_MEMO_TYPE = type(functools.cache(id))
_STORES = {"STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_DEREF"}
_SETTERS = ("set", "put", "add", "append", "extend", "insert", "update", "write", "register")


class Askers:
    """An answer reaches the statement that asks, unless a function on its way may keep it."""

    def __init__(self) -> None:
        self.by_module: dict[str, set[str]] = defaultdict(set)
        self._by_test: dict[str, set[str]] = defaultdict(set)
        self._by_class: dict[tuple[str, str], set[str]] = defaultdict(set)
        self._memos: dict[CodeType, list[_Memo]] = {}
        self._remembered: dict[_Memo, set[str]] = defaultdict(set)
        self._known_hits: dict[_Memo, int] = {}
        self._is_collecting = True

    def claim(self, fact: str) -> bool:
        """Note who is asking, and return false if the answer may reach any test."""
        frame, functions = sys._getframe(), list[FrameType]()
        while frame.f_back and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            functions += [] if frame.f_code.co_filename.startswith(str(PACKAGE)) else [frame]
            frame = frame.f_back
        if not self._is_collecting or any(_may_store(each.f_code) for each in functions):
            return False
        file = frame.f_code.co_filename
        decorated = _decorated_at(file, frame.f_lineno)
        names = (str(each.f_globals.get("__name__")) for each in functions)
        if not decorated and not all(name.startswith("torch.") for name in names):
            return False  # a function that is called for its effects may hand the answer on
        for memo in self._memos_of([each.f_code for each in functions]):
            self._follow(memo, fact)
        if isinstance(decorated, ast.ClassDef):
            self._by_class[decorated.name, file].add(fact)
        elif decorated and _is_only_a_test(decorated.name, frame.f_code):
            self._by_test[decorated.name].add(fact)
        else:
            self.by_module[file].add(fact)
        return True

    def end_collection(self, items: Iterable[pytest.Item]) -> set[str]:
        """Return all the claimed facts. Those of a class with no test are its module's."""
        self._is_collecting = False
        classes = {name for item in items for name in _classes_of(item)} if self._by_class else ()
        for (name, file), facts in self._by_class.items():
            if name not in classes:
                self.by_module[file] |= facts
        return set().union(
            *self.by_module.values(), *self._by_test.values(), *self._by_class.values()
        )

    def facts_of(self, item: pytest.Item) -> set[str]:
        """Return those of the decorators of a test, of its classes, and of what it names."""
        code = getattr(inspect.unwrap(getattr(item, "function", id)), "__code__", None)
        names = {*_classes_of(item), *getattr(item, "fixturenames", ())}
        names.update(code.co_names if code else ())
        by_name = [*self._by_test.items(), *((key[0], v) for key, v in self._by_class.items())]
        return set().union(*(v for name, v in by_name if name in item.name or name in names))

    def recalled(self) -> set[str]:
        """Return the facts that ``functools.cache`` has given out unseen since the last call."""
        hits = {memo: memo.cache_info().hits for memo in self._remembered}
        changed = [memo for memo in hits if hits[memo] != self._known_hits[memo]]
        self._known_hits = hits
        return set().union(*(self._remembered[memo] for memo in changed))

    def _memos_of(self, codes: list[CodeType]) -> list[_Memo]:
        """Return the caches around these functions, which have no frames of their own."""
        if new := {code: list[_Memo]() for code in codes if code not in self._memos}:
            for memo in (each for each in gc.get_objects() if type(each) is _MEMO_TYPE):
                if (code := getattr(vars(memo).get("__wrapped__"), "__code__", None)) in new:
                    new[code].append(memo)
            self._memos |= new
        return [memo for code in codes for memo in self._memos[code]]

    def _follow(self, memo: _Memo, fact: str) -> None:
        """Have each module's name for a cached function ask again as it gives the answer."""
        self._remembered[memo].add(fact)
        if memo in self._known_hits:
            return
        self._known_hits[memo] = memo.cache_info().hits

        @functools.wraps(memo)
        def asking(*args: Hashable, **kwargs: Hashable) -> object:
            if not self._is_collecting:
                return memo(*args, **kwargs)
            hits, result = memo.cache_info().hits, memo(*args, **kwargs)
            if all(map(self.claim, self._remembered[memo])):
                self._known_hits[memo] += memo.cache_info().hits - hits
            return result

        vars(asking).update(cache_info=memo.cache_info, cache_clear=memo.cache_clear)
        for module in list(sys.modules.values()):
            if getattr(module, "__dict__", {}).get(asking.__name__) is memo:
                setattr(module, asking.__name__, asking)


def _may_store(code: CodeType) -> bool:
    stores = (each for each in dis.get_instructions(code) if each.opname in _STORES)
    beyond = (each.opname != "STORE_DEREF" or each.argval in code.co_freevars for each in stores)
    return any(beyond) or any(name.startswith(_SETTERS) for name in code.co_names)


def _is_only_a_test(name: str, owner: CodeType) -> bool:
    """Return whether a function is named as tests are, and nothing else in its file names it."""
    source = "".join(linecache.getlines(owner.co_filename))
    is_in_tests = owner.co_name == "<module>" or "Test" in owner.co_name
    return (
        name.startswith("test") and is_in_tests and not re.search(rf"(?<!def )\b{name}\b", source)
    )


def _classes_of(item: pytest.Item) -> list[str]:
    classes = (node.obj for node in item.listchain() if isinstance(node, pytest.Class))
    return [base.__name__ for each in classes for base in each.__mro__]


def _decorated_at(file: str, line: int) -> _Definition | None:
    """Return the definition that has a decorator at a line."""
    for each in _decorated_in(file):
        last = each.lineno - isinstance(each, ast.ClassDef)  # a class's body may start on its line
        if each.decorator_list[0].lineno <= line <= last:
            return each
    return None


@functools.lru_cache(maxsize=4)
def _decorated_in(file: str) -> list[_Definition]:
    tree = ast.parse("".join(linecache.getlines(file) if file.endswith(".py") else ()))
    found = (e for e in statements_in(tree) if isinstance(e, _Definition) and e.decorator_list)
    return [each for each in found if not any(map(_binds_a_name, each.decorator_list))]


def _binds_a_name(decorator: ast.expr) -> bool:
    return any(isinstance(node, ast.NamedExpr) for node in ast.walk(decorator))
