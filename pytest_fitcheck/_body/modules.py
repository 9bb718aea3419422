"""The project's modules in this process, and which of them a test can reach.

A test depends on the whole of each file whose functions run for it, and on the top of each module
that it can import. Modules are reached in groups: a test file by itself, or a whole package.
"""

from __future__ import annotations

import contextlib
import importlib.util
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .._core.user_code.dependencies import EFFECTS, FILE, TOP
from .._core.user_code.digests import ANY_MODULE, Digests
from .._sandbox.noting import note
from . import rewritten


@dataclass
class _Module:
    name: str
    digests: Digests
    imports: set[str]
    """Its own name, and those of the modules that it names."""
    needs: set[str] = field(default_factory=set)
    """The dependencies of its import: the files that ran or were read, and facts of the card."""


class Modules:
    """``importer.py`` adds each module as it is loaded."""

    def __init__(self) -> None:
        self.test_files: set[str] = set()
        self._by_path: dict[str, _Module] = {}
        self._paths: dict[str, str] = {}
        """By the name of a module. That of a package with no file leads to one of its modules."""

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_path)

    def __contains__(self, path: str) -> bool:
        return path in self._by_path

    def add(self, name: str, path: str, digests: Digests) -> None:
        package = name if Path(path).stem == "__init__" else name.rpartition(".")[0]
        imports = {name}
        for each in digests.imports:
            with contextlib.suppress(ImportError):  # it goes above its package
                imports.add(importlib.util.resolve_name(each, package))
        self._by_path.setdefault(path, _Module(name, digests, imports))
        self._paths[name] = path
        if path not in self.test_files:
            self._paths.setdefault(name.partition(".")[0], path)

    def add_needs(self, path: str, dependencies: set[str]) -> None:
        """Note what importing a module has depended on."""
        self._by_path[path].needs |= dependencies

    @contextlib.contextmanager
    def importing(self, path: str) -> Iterator[None]:
        """Mark in the log of reads that a module is being imported, or with no path, a hook run."""
        note(f"{{{path}")
        rewritten.reported.clear()
        try:
            yield
        finally:
            note("}")
            rewritten.reported.clear()

    def state_of(self, dependency: str) -> str | None:
        """Return the state in which a module was loaded, or ``None`` for any other dependency."""
        kind, colon, path = dependency.partition(":")
        if (module := self._by_path.get(path)) is None:
            return None
        whole, top, effects, _ = module.digests
        return {FILE: whole, TOP: f"{whole} {top}", EFFECTS: f"{whole} {effects}"}.get(kind + colon)

    def with_effects(self) -> list[str]:
        """Return the groups whose import may change what other tests do."""
        paths = (path for path, module in self._by_path.items() if module.digests.effects)
        return sorted(set(map(self._group_of, paths)))

    def of_effects(self) -> set[str]:
        """Return the dependencies of those changes."""
        found, starts = set(), []
        for path, module in self._by_path.items():
            if module.digests.effects and path in self.test_files:
                found |= {f"{EFFECTS}{path}", *module.needs} - {f"{FILE}{path}"}
                starts += self._imported_by([path])
            elif module.digests.effects:
                starts.append(path)
        return found | self.reached_from(starts)

    def reached_from(self, paths: Iterable[str]) -> set[str]:
        """Return the dependencies of all that these modules can import."""
        members: dict[str, list[str]] = defaultdict(list)
        for path in self._by_path:
            members[self._group_of(path)].append(path)
        found: set[str] = set()
        waiting = [path for path in paths if path in self._by_path]
        while waiting:
            group = members.pop(self._group_of(waiting.pop()), [])
            for path in group:
                found |= {f"{TOP}{path}", *self._by_path[path].needs}
            waiting += self._imported_by(group)
        return found

    def _imported_by(self, paths: Iterable[str]) -> list[str]:
        """Return the loaded modules that these import."""
        names = {name for path in paths for name in self._by_path[path].imports}
        if ANY_MODULE in names:
            names |= {name for name, path in self._paths.items() if path not in self.test_files}
        packages = {name.partition(".")[0] for name in names}
        return [self._paths[name] for name in (names | packages) & self._paths.keys()]

    def _group_of(self, path: str) -> str:
        return path if path in self.test_files else self._by_path[path].name.partition(".")[0]
