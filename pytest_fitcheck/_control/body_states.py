"""The present states of what bodies depend on, the same in any checkout of the project."""

from __future__ import annotations

import contextlib
import os
import re
import stat
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from .._core.allocator.runtime import runtime_for
from .._core.device import Target, visible_count
from .._core.hardware.chips import chip_of
from .._core.user_code import dependencies as kinds
from .._core.user_code.digests import digests_of, hashed

NEVER = "never"
"""The state of what has no version, or was changed during this run. It matches no other."""
_ROOT = "<rootdir>"
_MAX_HASHED_BYTES = 256 << 20  # a larger file goes by its size and its time
_HUB_SECONDS = 10


class States:
    """Reads each dependency once in a run. Names and states have a placeholder for the rootdir."""

    def __init__(self, root: Path, environ: Mapping[str, str]) -> None:
        self._root, self._environ, self._started = str(root), environ, time.time_ns()
        self._roots = re.compile(
            f"(?:{re.escape(str(root))}|{re.escape(str(root.resolve()))})(?![\\w.-])"
        )
        self._known: dict[str, str | None] = {}
        self._readers: dict[str, Callable[[str], str | None]] = {
            kinds.FILE: self._content,
            kinds.TOP: lambda path: digests_of(Path(path).read_bytes()).top,
            kinds.EFFECTS: lambda path: digests_of(Path(path).read_bytes()).effects,
            kinds.STATUS: lambda path: self._status(path, with_size=True),
            kinds.KIND: lambda path: self._status(path, with_size=False),
            kinds.FOLDER: lambda path: _listing(path, ".pytest_cache".__ne__),
            kinds.TESTS: lambda path: _listing(path, kinds.may_hold_tests),
            kinds.IMPORT: self._module,
            kinds.VARIABLE: self._variable,
            kinds.ENVIRONMENT: lambda _: self._environment(),
            kinds.HUB: _commit,
            kinds.UNKEYED: lambda _: NEVER,
        }
        self._folders: dict[str, list[str]] = {}

    def portable(self, text: str) -> str:
        """Return a text with the placeholder for the rootdir."""
        return text if self._root == "/" else self._roots.sub(_ROOT, text)

    def local(self, text: str) -> str:
        """Return the text that ``portable`` was given, as it would be in this checkout."""
        return text.replace(_ROOT, self._root)

    def of(self, name: str, target: Target) -> str | None:
        """Return a dependency's state, or ``None`` if it does not exist."""
        kind, colon, rest = name.partition(":")
        if kind + colon == kinds.CARD:
            return fact_of(rest, target)
        if name not in self._known:
            try:
                self._known[name] = self._readers[kind + colon](self.local(rest))
            except (OSError, ValueError, SyntaxError):
                self._known[name] = None
        return self._known[name]

    def holds(self, name: str, state: str | None, target: Target) -> bool:
        """Return whether a dependency still has a state."""
        if state and name.startswith((kinds.TOP, kinds.EFFECTS)):
            whole, _, part = state.partition(" ")  # a file that is the same need not be parsed
            file = kinds.FILE + name.partition(":")[2]
            return self.of(file, target) == whole or self.of(name, target) == part
        return state != NEVER and self.of(name, target) == state

    def _content(self, path: str) -> str:
        status = Path(path).lstat()
        if not stat.S_ISREG(status.st_mode) or status.st_ctime_ns > self._started:
            return self._status(path, with_size=True)
        if status.st_size > _MAX_HASHED_BYTES:
            return f"{status.st_size}@{status.st_mtime_ns}"
        return hashed(Path(path).read_bytes())

    def _status(self, path: str, *, with_size: bool) -> str:
        status = Path(path).lstat()
        if stat.S_ISLNK(status.st_mode):
            return f"a link to {self.portable(str(Path(path).readlink()))}"
        if stat.S_ISDIR(status.st_mode) or not with_size:
            return stat.filemode(status.st_mode)[0]
        if not stat.S_ISREG(status.st_mode) or status.st_ctime_ns > self._started:
            return NEVER
        return f"{status.st_size} {status.st_mode & stat.S_IXUSR}"

    def _module(self, path: str) -> str:
        """Return the entries of a folder by which it may give a module of some name."""
        folder, _, name = path.rpartition("/")
        if folder not in self._folders:
            self._folders[folder] = []
            with contextlib.suppress(OSError):
                self._folders[folder] = sorted(each.name for each in Path(folder).iterdir())
        module = re.compile(rf"{re.escape(name)}(\.pyc?|(\..*)?\.so)?")
        found = [each for each in self._folders[folder] if each.startswith(name)]
        found = list(filter(module.fullmatch, found))
        return " ".join(
            [*found, *("__init__" for _ in found[:1] if Path(path, "__init__.py").exists())]
        )

    def _variable(self, name: str) -> str | None:
        """Return a digest of a variable, and never its value, which may be a secret."""
        value = self._environ.get(name)
        return None if value is None else hashed(os.fsencode(self.portable(value)))

    def _environment(self) -> str:
        names = (name for name in sorted(self._environ) if not kinds.VOLATILE.fullmatch(name))
        return hashed(ascii([(name, self._variable(name)) for name in names]).encode())


def _listing(path: str, counts: Callable[[str], bool]) -> str:
    with os.scandir(path) as entries:
        found = [
            (e.name, e.is_dir()) for e in entries if e.name != "__pycache__" and counts(e.name)
        ]
    return hashed(ascii(sorted(found)).encode())


def fact_of(name: str, target: Target) -> str:
    """Return the state of one of the facts that ``_virtual/card_reads.py`` names."""
    device, chip = target.device, chip_of(target.device)
    capability = device.compute_capability or (0, 0)
    facts = {
        "count": visible_count(target),
        "era": (7, 0) <= capability <= (12, 1) or capability,  # all that torch's attention knows
        "family": 8 if capability[0] == 8 else capability,
        "capability": capability,
        "chip": (capability, chip.multiprocessors),
        "workspace": runtime_for(device, {}).workspace_bytes,
        "context": device.context_bytes,
        "memory": (target.capacity_bytes, device.context_bytes),
    }
    return str(facts.get(name, (device.name, *facts.values())))


def _commit(name: str) -> str:
    """Return the commit that a repository's revision stands for, or the Hub's refusal."""
    from huggingface_hub import HfApi

    endpoint, kind, repository, revision = name.split(" ", 3)
    try:
        api = HfApi(endpoint=endpoint)
        found = api.repo_info(repository, revision=revision, repo_type=kind, timeout=_HUB_SECONDS)
    except Exception as error:  # each release of the client has its own library for HTTP
        status = getattr(getattr(error, "response", None), "status_code", None)
        return f"{kinds.REFUSED} {status}" if status in (401, 403, 404) else NEVER
    return found.sha or NEVER
