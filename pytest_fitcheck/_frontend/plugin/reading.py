"""Reading the value of a flag or of its setting, and parsing the kinds of value."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import pytest

from ..._core.errors import InvalidInput, unknown_name
from .options import OPTIONS, flag, read_ini

_T = TypeVar("_T")


class Reader:
    """Reads and parses an option: the flag if it is given, or else the setting of that name.

    A value that its parser refuses is a ``pytest.UsageError`` that names the option.
    """

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def __call__(self, name: str, parse: Callable[[Any], _T], default: _T) -> _T:
        try:
            if self.flagged(name):
                return parse(self._config.getoption(name))
            value = read_ini(self._config, name)
            return default if value in (None, "", []) else parse(value)
        except (TypeError, ValueError) as error:
            raise pytest.UsageError(
                f"{flag(name) if self.flagged(name) else name}: {error}"
            ) from None

    @property
    def writes(self) -> bool:
        """Whether this process writes files. Under xdist, only the controller does."""
        return not hasattr(self._config, "workerinput")

    def resolve(self, name: str, text: str) -> Path:
        """Return a path from the current folder for a flag, and from the rootdir for a setting."""
        base = self._config.invocation_params.dir if self.flagged(name) else self._config.rootpath
        return base / Path(os.path.expandvars(text)).expanduser()

    def path(self, name: str) -> Path | None:
        return self(name, lambda text: self.resolve(name, text), None)

    def output(self, name: str) -> Path | None:
        """Return the path of a file to write, or ``None`` if this process writes none."""
        if not self.writes:
            return None
        return self(name, lambda text: writable(self.resolve(name, text)), None)

    def flagged(self, name: str) -> bool:
        return name in OPTIONS and self._config.getoption(name) is not None


def one_of(*choices: str) -> Callable[[str], str]:
    """Return a parser that takes only these words."""

    def parse(text: str) -> str:
        if text not in choices:
            raise unknown_name("value", text, choices)
        return text

    return parse


def whole_number(minimum: int) -> Callable[[str], int]:
    """Return a parser of whole numbers from ``minimum`` up."""

    def parse(text: str) -> int:
        if not str(text).strip().isdecimal() or int(text) < minimum:
            raise InvalidInput(f"{text!r} is not a whole number of at least {minimum}")
        return int(text)

    return parse


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def seconds(text: str) -> float:
    """Parse a positive number of seconds."""
    if not _number(text) > 0:
        raise InvalidInput(f"{text!r} is not a positive number of seconds")
    return float(text)


def a_share(text: str) -> float:
    """Parse ``0.1`` or ``10%``."""
    text = str(text)
    share = _number(text[:-1]) / 100 if text.endswith("%") else _number(text)
    if not 0 <= share < 1:
        raise InvalidInput(f"{text!r} is not a share from 0 to under 1, such as 0.1 or 10%")
    return share


def name_list(text: str) -> list[str]:
    """Split text at commas and line ends."""
    return [name.strip() for name in re.split("[,\n]", text) if name.strip()]


def writable(path: Path) -> Path:
    """Return the path if it can be written, so that a long run does not fail at its end."""
    if path.is_dir():
        raise InvalidInput(f"{path} is a folder")
    if path.exists() and not path.is_file():
        return path
    folder = next(parent for parent in path.parents if parent.exists())
    trial = folder / f".fitcheck-{os.urandom(6).hex()}.tmp"
    try:
        trial.touch()
        trial.unlink()
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror}") from None
    return path
