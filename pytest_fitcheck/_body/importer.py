"""Importing the project's modules so that their functions report when they run.

The user's own also get the changes of ``assertions.py``. Python's bytecode cache never sees either.
"""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import marshal
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

import pytest
from _pytest.assertion.rewrite import AssertionRewritingHook, rewrite_asserts

from .._core import patches, sandbox_settings
from .._core.files import write_atomically
from .._core.project import is_project_file, is_users_module
from .._core.user_code.digests import Digests, digests_of, hashed
from .._sandbox.noting import unlogged
from . import assertions, rewritten
from .modules import Modules

_LEAST_KEPT_BYTES = 4096  # a smaller module is rewritten in a few milliseconds
_Compiled = tuple[CodeType, tuple[str, str, str, tuple[str, ...]], list[str]]
"""A module's code, its digests, and the lines of its assertions."""


class RewritingFinder:
    """Finds a module as the other finders would, and loads it itself if it is the project's."""

    def __init__(self, config: pytest.Config, modules: Modules, version: str) -> None:
        self._config, self._modules, self._version = config, modules, version
        self._finding: set[str] = set()
        patches.patch(f"builtins:{assertions.HOOKS}", rewritten)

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
        if is_project_file(spec.origin) and (is_test or type(spec.loader) is SourceFileLoader):
            config = self._config if is_test else None
            spec.loader = _Loader(name, spec.origin, config, self._modules, self._version)
        elif is_test:  # an installed plugin, whose rewritten bytecode the sandbox would not keep
            spec.loader = SourceFileLoader(name, spec.origin)
        return spec


class _Loader(SourceFileLoader):
    """With a ``config``, pytest rewrites the asserts too, which decides how long tensors live."""

    def __init__(
        self, name: str, path: str, config: pytest.Config | None, modules: Modules, version: str
    ) -> None:
        super().__init__(name, path)
        self._config, self._modules, self._version = config, modules, version

    def get_code(self, fullname: str) -> CodeType:
        with unlogged():
            code, digests, lines = self._compiled(self.get_data(self.path))
        assertions.assertion_lines.update(lines)
        self._modules.add(self.name, self.path, Digests(*digests))
        return code

    def exec_module(self, module: ModuleType) -> None:
        setattr(module, assertions.HOOKS, rewritten)
        with self._modules.importing(self.path):
            super().exec_module(module)

    def _compiled(self, source: bytes) -> _Compiled:
        """Return the rewritten module, from fitcheck's cache if it is there."""
        is_users = is_users_module({"__name__": self.name, "__file__": self.path})
        if sandbox_settings.VARIABLE not in os.environ or len(source) < _LEAST_KEPT_BYTES:
            return self._compile(source, is_users)
        hook = self._config and self._config.getini("enable_assertion_pass_hook")
        facts = (self._version, is_users, hook, sys.flags.optimize, importlib.util.MAGIC_NUMBER)
        stamp = hashed(repr(facts).encode() + source).encode()
        kept = Path(sandbox_settings.settings().cache, "rewritten", hashed(os.fsencode(self.path)))
        with contextlib.suppress(OSError, EOFError, ValueError):
            if (data := kept.read_bytes()).startswith(stamp):
                found: _Compiled = marshal.loads(data[len(stamp) :])
                return found
        compiled = self._compile(source, is_users)
        with contextlib.suppress(OSError):
            write_atomically(kept, stamp + marshal.dumps(compiled), durable=False)
        return compiled

    def _compile(self, source: bytes, is_users: bool) -> _Compiled:
        tree = ast.parse(source, self.path)
        whole, top, effects, imports = digests_of(source, tree)
        lines = assertions.rewrite(tree, Path(self.path)) if is_users else []
        assertions.report_calls(tree, self.path)
        if self._config:
            rewrite_asserts(tree, source, self.path, self._config)
        code = compile(tree, self.path, "exec", dont_inherit=True)
        return code, (whole, top, effects, imports), lines
