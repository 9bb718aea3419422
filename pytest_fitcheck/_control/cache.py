"""Answers stored on disk, each with the states of the things that it depends on."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from .._core.device import on_virtual_cards
from .._core.files import write_atomically
from .._core.project import PACKAGE
from .._core.user_code.dependencies import Dependencies, unchanged

_MAX_BYTES = 512 << 20
_KEY = re.compile("[0-9a-f]{32}")  # the folder may be one of the user's own
_RELEVANT_VARIABLES = (
    "PYTORCH_",
    "TORCH_",
    "TORCHINDUCTOR_",
    "CUBLAS",
    "BNB_",
    "TRANSFORMERS_",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_ENDPOINT",
    "USE_HUB_KERNELS",
)


def digest(data: object) -> str:
    """Return a cache key for plain data, dataclasses and requests."""
    text = json.dumps(msgspec.to_builtins(data), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@functools.cache
def release() -> str:
    """Return a digest of fitcheck's own code, which tells its releases apart."""
    files = sorted(
        f"{folder}{os.sep}{name}"
        for folder, _, names in os.walk(PACKAGE)
        for name in names
        if name.endswith((".py", ".c", ".h", ".csv"))
    )
    return hashlib.sha256(b"\0".join(map(_content, files))).hexdigest()[:12]


def _content(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (pathlib is several times slower)
        return file.read()


def software() -> str:
    """Return a digest of fitcheck's code, Python, every installed release and torch's variables."""
    releases: list[str] = []
    for entry in sys.path:
        with contextlib.suppress(OSError):
            names = os.listdir(entry or ".")  # noqa: PTH208
            releases += [name for name in names if name.endswith(".dist-info")]
    variables = {k: v for k, v in os.environ.items() if k.startswith(_RELEVANT_VARIABLES)}
    return digest([sys.version, sorted(set(releases)), release(), variables, on_virtual_cards()])


class Cache:
    """A folder with one JSON file for each key. With no folder, nothing is stored.

    An entry that is damaged or out of date is a miss, and one that cannot be saved is dropped.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def get(
        self, key: str, holds: Callable[[Dependencies], bool] = unchanged
    ) -> tuple[object, Dependencies] | None:
        """Return an entry's value and what it depends on, if that ``holds``, or else ``None``."""
        if self._folder is None:
            return None
        path = f"{self._folder}{os.sep}{key}.json"
        try:
            checksum, _, body = _content(path).partition(b"\n")
        except OSError:
            return None
        if checksum != _checksum(key, body):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # so that it is among the last to be pruned
        value, dependencies = json.loads(body)
        return (value, dependencies) if holds(dependencies) else None

    def put(self, key: str, value: object, dependencies: Dependencies) -> None:
        """Store a value, which holds for as long as its dependencies keep their states."""
        if self._folder is not None:
            body = json.dumps([msgspec.to_builtins(value), dependencies]).encode()
            with contextlib.suppress(OSError):
                write_atomically(
                    self._folder / f"{key}.json", _checksum(key, body) + b"\n" + body, durable=False
                )

    def prune(self, most_bytes: int = _MAX_BYTES) -> None:
        """Remove the entries that were used longest ago, until the rest take ``most_bytes``."""
        with contextlib.suppress(OSError):  # another run is pruning
            paths = self._folder.glob("*.json") if self._folder else ()
            entries = [(path.stat(), path) for path in paths if _KEY.fullmatch(path.stem)]
            for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
                if (most_bytes := most_bytes - status.st_size) < 0:
                    path.unlink()

    @contextlib.contextmanager
    def lock(self, key: str, patience: float, tick: Callable[[], None]) -> Iterator[None]:
        """Lock a key, so that two processes do not work out the same entry.

        After ``patience`` seconds, go on without the lock: its holder may have been suspended.
        """
        import filelock

        deadline = time.monotonic() + patience
        with contextlib.ExitStack() as stack:
            while self._folder is not None and time.monotonic() < deadline:
                try:
                    self._folder.mkdir(parents=True, exist_ok=True)
                    stack.enter_context(
                        filelock.FileLock(self._folder / f"{key}.lock", timeout=0.2)
                    )
                except filelock.Timeout:
                    tick()
                    continue
                except (OSError, NotImplementedError):
                    pass  # without a lock, the work may be done twice
                break
            yield


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).hexdigest().encode()
