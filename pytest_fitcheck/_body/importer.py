"""Importing the user's modules with ``_body/assertions.py``'s changes, and never caching them."""

from __future__ import annotations

import ast
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

import pytest
from _pytest.assertion.rewrite import AssertionRewritingHook, rewrite_asserts

from .._core.project import is_users_module
from . import assertions, rewritten


class RewritingFinder:
    """Finds a module as the other finders would, and loads it itself if it is the user's."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._finding: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self._finding:
            return None
        self._finding.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in list(sys.meta_path))
            spec = next(filter(None, specs), None)
        finally:
            self._finding.discard(name)
        if not spec or not spec.origin:
            return spec
        is_test = isinstance(spec.loader, AssertionRewritingHook)
        if is_users_module({"__name__": name, "__file__": spec.origin}):
            if is_test or type(spec.loader) is SourceFileLoader:
                spec.loader = _Loader(name, spec.origin, self._config if is_test else None)
        elif is_test:  # an installed plugin, whose rewritten bytecode the sandbox would not keep
            spec.loader = SourceFileLoader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    """With a ``config``, pytest rewrites the asserts too, which decides how long tensors live."""

    def __init__(self, name: str, path: str, config: pytest.Config | None) -> None:
        super().__init__(name, path)
        self._config = config

    def get_code(self, fullname: str) -> CodeType:
        source = self.get_data(self.path)
        tree = ast.parse(source, self.path)
        assertions.rewrite(tree, Path(self.path))
        if self._config:
            rewrite_asserts(tree, source, self.path, self._config)
        return compile(tree, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        setattr(module, assertions.HOOKS, rewritten)
        super().exec_module(module)
