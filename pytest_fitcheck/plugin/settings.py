"""Flags and ini values, resolved and checked once."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pytest

from .._checker import PROBES, CheckerSettings
from ..core.errors import InvalidInput, unknown_name
from ..core.ladder import Limits
from ..core.units import parse_size
from ..profiles.catalogue import catalogue, parse_target
from .options import OPTIONS, flag

_T = TypeVar("_T")


@dataclass(frozen=True, kw_only=True)
class Settings:
    checker: CheckerSettings
    plan: bool
    targets: tuple[str, ...]
    heal: str
    json_path: Path | None
    patch_path: Path | None


def read_settings(config: pytest.Config) -> Settings:
    """Raises ``pytest.UsageError`` for a bad value, naming the option that held it."""
    read = _Reader(config)
    cards = read("fitcheck_cards", lambda lines: (catalogue(lines), tuple(lines))[1], ())
    limits = Limits(
        headroom=read("fitcheck_headroom", _share, Limits.headroom),
        max_attempts=read("fitcheck_max_attempts", _whole(1), Limits.max_attempts),
    )
    checker = CheckerSettings(
        probe=read("fitcheck_probe", _one_of(*PROBES), CheckerSettings.probe),
        cap_bytes=read("fitcheck_memory", parse_size, None),
        cards=cards,
        timeout=read("fitcheck_timeout", _seconds, CheckerSettings.timeout),
        limits=limits,
        cache_folder=read.path("fitcheck_cache_dir") or _default_cache(config),
    )
    return Settings(
        checker=checker,
        plan=read("fitcheck_plan", bool, False),
        targets=read("fitcheck_target", lambda text: _targets(text, cards), ()),
        heal=read("fitcheck_heal", _one_of("safe", "all", "off"), "safe"),
        patch_path=read.output("fitcheck_patch"),
        json_path=read.output("fitcheck_json"),
    )


class _Reader:
    """A flag wins over its ini twin."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def __call__(self, name: str, parse: Callable[[Any], _T], default: _T) -> _T:
        try:
            if self._flagged(name):
                return parse(self._config.getoption(name))
            value = self._ini(name)
            return default if value in (None, "", []) else parse(value)
        except (TypeError, ValueError) as error:
            raise pytest.UsageError(
                f"{flag(name) if self._flagged(name) else name}: {error}"
            ) from None

    def path(self, name: str, check: Callable[[Path], Path] = Path) -> Path | None:
        """Paths in flags start at the current folder, and those in ini files at the rootdir."""
        config = self._config
        base = config.invocation_params.dir if self._flagged(name) else config.rootpath
        return self(
            name, lambda text: check(base / Path(os.path.expandvars(text)).expanduser()), None
        )

    def output(self, name: str) -> Path | None:
        remote = hasattr(self._config, "workerinput")  # only the controller writes files
        return None if remote else self.path(name, _writable)

    def _flagged(self, name: str) -> bool:
        return name in OPTIONS and self._config.getoption(name) is not None

    def _ini(self, name: str) -> Any:
        try:
            return self._config.getini(name)
        except TypeError as error:  # pytest refuses a bare TOML number or list for a string option
            found = re.search(r"got (?:int|float|list): (.+)", str(error))
            if found is None:
                raise
            return re.sub(r"[\[\]']", "", found[1])


def _default_cache(config: pytest.Config) -> Path | None:
    cache = getattr(config, "cache", None)
    try:
        return None if cache is None else Path(cache.mkdir("fitcheck"))
    except OSError:
        return None


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise unknown_name("value", text, choices)
        return text

    return parse


def _whole(minimum: int) -> Callable[[str], int]:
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


def _seconds(text: str) -> float:
    if not _number(text) > 0:
        raise InvalidInput(f"{text!r} is not a positive number of seconds")
    return float(text)


def _share(text: str) -> float:
    text = str(text)
    share = _number(text[:-1]) / 100 if text.endswith("%") else _number(text)
    if not 0 <= share < 1:
        raise InvalidInput(f"{text!r} is not a share from 0 to under 1, such as 0.1 or 10%")
    return share


def _targets(text: str, cards: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(filter(None, (n.strip().lower() for n in re.split("[,\n]", text)))))
    if not names:
        raise InvalidInput("name at least one card, such as t4")
    for name in names:
        if name != "cpu":
            parse_target(name, catalogue(cards))
    return names


def _writable(path: Path) -> Path:
    """Refuse now what would fail after a long run."""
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
