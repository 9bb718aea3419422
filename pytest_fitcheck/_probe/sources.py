"""The project files that a dry run imported or read, as seen from inside the worker."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import Any

from .._core.project import LIBRARIES, is_project_file
from .cache import file_digest


class Sources:
    """Digests are those of the first sight, since that is the code which stays imported."""

    def __init__(self) -> None:
        self._digests: dict[str, str | None] = {}
        self._opened: set[str] = set()
        self._watching = False
        sys.addaudithook(self._audit)

    def watch_reads(self, on: bool) -> None:
        self._watching = on

    def collect(self, *, user_code: bool, data: Iterable[str]) -> dict[str, str | None]:
        """Digests of ``data``, of editable libraries and, for user code, of the whole project."""
        self._watching = False
        files = {
            vars(module).get("__file__")
            for name, module in list(sys.modules.items())
            if hasattr(module, "__dict__") and (user_code or name.partition(".")[0] in LIBRARIES)
        }
        code = [file for file in files if isinstance(file, str) and is_project_file(file)]
        for file in code:
            if file not in self._digests:
                self._digests[file] = file_digest(file)
        read = {file for file in self._opened if user_code and is_project_file(file)}
        digests = {file: file_digest(file) for file in {*read, *data}}
        return digests | {file: self._digests[file] for file in code}

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and self._watching and isinstance(arguments[0], str | os.PathLike):
            path = os.path.abspath(os.fsdecode(arguments[0]))  # noqa: PTH100
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                self._opened.discard(path)
            elif "__pycache__" not in path and os.path.isfile(path):  # noqa: PTH113
                self._opened.add(path)
