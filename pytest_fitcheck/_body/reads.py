"""Turning the sandbox's log of reads into the dependencies of a collection and of each test.

| Kind | The dry run                                                                      |
|------|----------------------------------------------------------------------------------|
| o s  | opened a file, or asked for its status                                           |
| l m  | listed a folder, or looked for a module in one                                   |
| v V  | read a variable, in a library or in the user's code                              |
| e    | started a program, which may read any variable                                   |
| h x  | downloaded from a repository of the Hub, or used something that has no version   |
| r    | ran a function of one of the project's files                                     |
| { }  | began or ended importing one of the project's modules, or running one of its hooks |
| ( )  | began or ended calls that do not count                                           |
"""

from __future__ import annotations

import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import pytest

from .._core.findings import READS_FILE, Findings
from .._core.project import is_project_file
from .._core.user_code import dependencies as kinds
from .._core.user_code.dependencies import FILE, Dependencies
from .askers import Askers
from .modules import Modules

_KINDS = {"o": FILE, "s": kinds.STATUS, "l": kinds.FOLDER, "m": kinds.IMPORT, "h": kinds.HUB}
_KINDS |= {"v": kinds.VARIABLE, "V": kinds.VARIABLE, "x": kinds.UNKEYED}
_KINDS |= {"r": FILE}
_BYTECODE = re.compile(r"/__pycache__/([^./]+)\.[^/]*\.pyc$")
# Libraries start these, whose own variables go through getenv or play no part.
_TOOLS = re.compile(r"(^|/)(ldconfig|uname|lscpu|file|ptxas\S*|gcc|cc|cc1|as|ld|collect2|objdump)$")
_OPTIONS = f"{kinds.VARIABLE}PYTEST_ADDOPTS"


class Reads:
    """Follows the log. What one test has read counts for the later ones of its process too."""

    def __init__(self, folder: Path, modules: Modules, askers: Askers) -> None:
        self.of_collection: Dependencies = {}
        self.shared: Dependencies = {}
        """What every test depends on."""
        self._log, self._modules, self.askers = folder / READS_FILE, modules, askers
        self._smi = f"e{folder}/bin/nvidia-smi"
        self._offset, self._unlogged = 0, Counter[str]()
        self._left_out: tuple[str, ...] = ()
        self._given: set[str] = set()
        self._starts: set[str] = set()
        self._plugins: list[str] = []
        self._root, self._has_started = Path(), False

    def end_collection(self, session: pytest.Session, findings: Findings) -> None:
        """Work out ``of_collection`` and ``shared``."""
        config = session.config
        cache = getattr(config, "cache", None)
        self._left_out = (os.path.realpath(cache._cachedir),) if cache else ()
        shared, own, importing = set(), set(), list[str]()
        self._root = config.rootpath
        for kind, text in self._entries():
            if kind in "{}":
                importing[:] = [*importing, text] if kind == "{" else importing[:-1]
            elif not importing and kind in "osl":  # pytest is looking for tests
                own.add(self._of_search(kind, text))
            elif (
                kind in "or"
                and text.endswith(".py")
                and importing
                and importing[-1] in self._modules
            ):
                self._modules.add_needs(importing[-1], {f"{FILE}{text}"})
                own.add(f"{FILE}{text}")
            elif kind == "r" and text in self._modules.test_files:
                self._modules.add_needs(text, {f"{FILE}{text}"})
            else:
                shared.add(self._dependency(kind, text))
        own |= _of_card(self.askers.end_collection(session.items))
        for file, facts in self.askers.by_module.items():
            if file in self._modules:
                self._modules.add_needs(file, _of_card(facts))
            else:
                shared |= _of_card(facts)
        shared |= _of_card(["count", *findings.asked, *findings.used, *self.askers.recalled()])
        shared |= {f"{FILE}{path}" for path in _project_modules() if path not in self._modules}
        self._plugins = [
            file
            for plugin in config.pluginmanager.get_plugins()
            if (file := str(getattr(plugin, "__dict__", {}).get("__file__"))) in self._modules
            and Path(file).name != "conftest.py"
        ]
        own |= {f"{FILE}{path}" for path in self._modules}
        self.of_collection = self._with_states(own | shared)
        self.shared = self._with_states((shared | self._modules.of_effects()) - {_OPTIONS})
        self._given = set(self.shared)

    def skip(self) -> None:
        """Pass over what earlier processes have logged."""
        self._offset = self._log.stat().st_size if self._log.exists() else 0

    def new(self, item: pytest.Item, findings: Findings | None) -> Dependencies:
        """Return what a pass through a test adds to this process's dependencies."""
        found, starts = set(), {str(item.path), *self._plugins}
        if str(item.path) not in self._starts:
            above = (f"{f}/conftest.py" for f in item.path.parents if f not in self._root.parents)
            starts |= set(above)
        has_imported = False
        for kind, text in self._entries():
            if kind not in "{}":
                found.add(self._dependency(kind, text))
            has_imported |= kind == "{" and text in self._modules
            starts |= {text} if kind == "r" else set()
            found |= {f"{kinds.TOP}{text}"} if kind == "{" and text in self._modules else set()
        new, self._starts = starts - self._starts, starts | self._starts
        found |= {f"{FILE}{path}" for path in new}
        if has_imported or any(f"{kinds.TOP}{path}" not in self._given for path in new):
            found |= self._modules.reached_from(self._starts)
        found |= _of_card(findings.asked if findings else ())
        found -= {*self._given, _OPTIONS}
        self._given |= found
        return self._with_states(found)

    def _entries(self) -> Iterator[tuple[str, str]]:
        if not self._log.exists():
            yield "x", "there is no sandbox to see what it reads"
            return
        with self._log.open("rb") as log:
            log.seek(self._offset)
            data = log.read().rpartition(b"\0")[0]
        self._offset += len(data) + bool(data)
        for entry in os.fsdecode(data).split("\0") if data else ():
            thread, _, rest = entry.partition(" ")
            if rest == self._smi:  # fitcheck's own, which ends with ")"
                self._unlogged[thread] = 1
            elif rest in "()":
                self._unlogged[thread] += 1 if rest == "(" else -1
            elif self._unlogged[thread] <= 0:
                yield rest[0], rest[1:]

    def _dependency(self, kind: str, text: str) -> str:
        """Return the dependency for an entry, or nothing if it has none."""
        if kind == "e":
            is_this_process, self._has_started = not self._has_started, True
            return "" if is_this_process or _TOOLS.search(text) else kinds.ENVIRONMENT
        if kind == "s" and f"{self._root}/".startswith(f"{text}/"):
            return ""  # a checkout may move
        text = _BYTECODE.sub(r"/\1.py", text) if kind == "o" else text
        if kind in "osl" and (text.startswith(self._left_out) or _is_a_draft(text)):
            return ""
        if kind in "vV" and text.startswith(("PYTEST_CURRENT_TEST", "FITCHECK_")):
            return ""
        if kind == "v" and kinds.VOLATILE.fullmatch(text):
            return ""
        return f"{kinds.KIND if kind == 's' and text.endswith('.py') else _KINDS[kind]}{text}"

    def _of_search(self, kind: str, path: str) -> str:
        """Return the dependency for a read by pytest, to which sizes and reports do not matter."""
        if not (dependency := self._dependency(kind, path)) or kind == "o":
            return dependency
        if kind == "l":
            return f"{kinds.TESTS}{path}"
        return f"{kinds.KIND}{path}" if kinds.may_hold_tests(Path(path).name) else ""

    def _with_states(self, names: Iterable[str]) -> Dependencies:
        """Return dependencies with the states of the loaded modules. The parent reads the rest."""
        return {name: self._modules.state_of(name) for name in sorted(filter(None, names))}


def _of_card(facts: Iterable[str]) -> set[str]:
    return {f"{kinds.CARD}{fact}" for fact in facts}


def _is_a_draft(path: str) -> bool:
    """Return whether a path is bytecode, or a random name in the folder for temporary files."""
    folder, _, name = path.rpartition("/")
    is_random = folder == tempfile.tempdir and re.fullmatch(r"(tmp|pymp-)?[a-z0-9_]{8}\b.*", name)
    return "/__pycache__" in path or bool(is_random and not os.path.lexists(path))


def _project_modules() -> Iterator[str]:
    for module in list(sys.modules.values()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and is_project_file(file):
            yield file
