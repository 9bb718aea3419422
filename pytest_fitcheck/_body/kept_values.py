"""Noticing that tests have left values in the user's modules or fixtures, for later ones."""

from __future__ import annotations

import sys
from collections.abc import Iterator

import pytest

from .._core.project import is_users_module

_OWN = ("__", "tearDown_exceptions")  # Python's and unittest's
_DEPTH = 3  # a module's variable, its attribute, and that one's entry


class KeptValues:
    """Make it before the first test of a process. It goes by identities, and runs no user code."""

    def __init__(self) -> None:
        spaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
        self._modules = {str(each["__name__"]): each for each in spaces if is_users_module(each)}
        self._at_start = self._identities()

    def may_be_read_after(self, item: pytest.Item) -> bool:
        """Return whether a value has changed, or a test has had a wide fixture's to change."""
        fixtures = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {}).values()
        results = (each[-1].cached_result for each in fixtures if self._is_users(each[-1].func))
        return any(r and r[0] is not None for r in results) or self._identities() != self._at_start

    def _identities(self) -> list[int]:
        return [each for space in self._modules.values() for each in self._within(space, _DEPTH)]

    def _within(self, value: object, depth: int) -> Iterator[int]:
        yield id(value)
        kind = type(value)  # isinstance would ask a proxy for its class
        if self._is_users(value if issubclass(kind, type) else kind):
            value, kind = dict(getattr(value, "__dict__", {})), dict
        parts: list[object] = []
        if issubclass(kind, dict) and isinstance(value, dict):
            parts = [v for k, v in dict.items(value) if not (type(k) is str and k.startswith(_OWN))]
        elif issubclass(kind, list | set) and isinstance(value, list | set):
            parts = list(value)
        for part in parts if depth else ():
            yield from self._within(part, depth - 1)

    def _is_users(self, defined: object) -> bool:
        return getattr(defined, "__module__", None) in self._modules
