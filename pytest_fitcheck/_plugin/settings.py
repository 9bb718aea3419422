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
from .._core.errors import InvalidInput, unknown_name
from .._core.gates import CONDITIONS, Gates
from .._core.ladder import Limits
from .._core.lockfile import Peaks, read_peaks
from .._core.units import parse_size
from .._profiles.catalogue import catalogue, parse_target
from .._profiles.requirement import parse_requirement
from .lanes import LaneFilter, read_lanes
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
    matrix_path: Path | None
    report_paths: tuple[Path, ...]
    step_summary: Path | None
    require: str | None
    gates: Gates
    lane: LaneFilter | None
    record: bool
    lock_path: Path
    peaks: Peaks
    drift_tolerance: float
    wait: float
    cpu_metering: bool


def read_settings(config: pytest.Config) -> Settings:
    """Raises ``pytest.UsageError`` for a bad value, naming the option that held it."""
    read = _Reader(config)
    cards = read("fitcheck_cards", lambda lines: (catalogue(lines), tuple(lines))[1], ())
    limits = Limits(
        headroom=read("fitcheck_headroom", _share, Limits.headroom),
        max_attempts=read("fitcheck_max_attempts", _whole(1), Limits.max_attempts),
    )
    require = read("fitcheck_require", lambda text: parse_requirement(text, catalogue(cards)), None)
    checker = CheckerSettings(
        fresh_profile=require is not None,
        probe=read("fitcheck_probe", _one_of(*PROBES), CheckerSettings.probe),
        cap_bytes=read("fitcheck_memory", parse_size, None),
        cards=cards,
        timeout=read("fitcheck_timeout", _seconds, CheckerSettings.timeout),
        limits=limits,
        cache_folder=read.path("fitcheck_cache_dir") or _default_cache(config),
    )
    plan, record = read("fitcheck_plan", bool, False), read("fitcheck_record", bool, False)
    targets: tuple[str, ...] = read("fitcheck_target", lambda text: _targets(text, cards), ())
    if read.flagged("fitcheck_matrix") and not (plan and targets):
        raise pytest.UsageError("--fitcheck-matrix needs --fitcheck-plan and --fitcheck-target")
    lock_path = read.path("fitcheck_lock") or config.rootpath / "fitcheck.lock"
    step_summary = os.environ.get("GITHUB_STEP_SUMMARY")
    try:
        if step_summary and read.writes:
            _writable(Path(step_summary))
        peaks = read_peaks(_writable(lock_path) if record and read.writes else lock_path)
    except InvalidInput as error:
        raise pytest.UsageError(f"fitcheck: {error}") from None
    return Settings(
        checker=checker,
        plan=plan,
        targets=targets,
        heal=read("fitcheck_heal", _one_of("safe", "all", "off"), "safe"),
        json_path=read.output("fitcheck_json"),
        patch_path=read.output("fitcheck_patch"),
        matrix_path=read.output("fitcheck_matrix") if plan and targets else None,
        report_paths=_reports(read, step_summary),
        step_summary=Path(step_summary) if step_summary else None,
        require=require,
        gates=_gates(read, plan),
        lane=_lane(read),
        record=record,
        lock_path=lock_path,
        peaks=peaks,
        drift_tolerance=read("fitcheck_drift_tolerance", _share, 0.1),
        cpu_metering=read("fitcheck_cpu_metering", bool, True),
        wait=read("fitcheck_wait", _seconds, 1800.0),
    )


def _gates(read: _Reader, plan: bool) -> Gates:
    """A plan fails on ``unknown`` unless it is told to fail on ``none``."""
    word = _one_of(*CONDITIONS, "none")
    named = read(
        "fitcheck_fail_on", lambda text: {word(n) for n in _names(text) or [text]}, set[str]()
    )
    overridden = read.flagged("fitcheck_fail_on") and not read.flagged("fitcheck_strict")
    if read("fitcheck_strict", bool, False) and not overridden:
        named = set(CONDITIONS)
    if plan and "none" not in named:
        named.add("unknown")
    return Gates(named, read("fitcheck_max_skips", _whole(0), None))


def _lane(read: _Reader) -> LaneFilter | None:
    def select(card: str) -> LaneFilter:
        path = read.path("fitcheck_lanes")
        if path is None:
            raise InvalidInput("it needs --fitcheck-lanes, the JSON report of a plan")
        return LaneFilter(read_lanes(path), card.strip().lower())

    lane = read("fitcheck_lane", select, None)
    if lane is None and read.flagged("fitcheck_lanes"):
        raise pytest.UsageError("--fitcheck-lanes needs --fitcheck-lane, the card to run")
    return lane


def _reports(read: _Reader, step_summary: str | None) -> tuple[Path, ...]:
    def check(name: str) -> Path:
        if Path(name).suffix.lower() not in (".md", ".html", ".htm"):
            raise InvalidInput(f"{name!r} must end in .md or .html")
        return _writable(read.resolve("fitcheck_report", name))

    def paths(text: str) -> tuple[Path, ...]:
        return tuple(check(name) for name in _names(text) or [text] if name != step_summary)

    return read("fitcheck_report", paths, ()) if read.writes else ()


class _Reader:
    """A flag wins over its ini twin."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def __call__(self, name: str, parse: Callable[[Any], _T], default: _T) -> _T:
        try:
            if self.flagged(name):
                return parse(self._config.getoption(name))
            value = self._ini(name)
            return default if value in (None, "", []) else parse(value)
        except (TypeError, ValueError) as error:
            raise pytest.UsageError(
                f"{flag(name) if self.flagged(name) else name}: {error}"
            ) from None

    @property
    def writes(self) -> bool:
        """Only the controller writes files."""
        return not hasattr(self._config, "workerinput")

    def resolve(self, name: str, text: str) -> Path:
        """Paths in flags start at the current folder, and those in ini files at the rootdir."""
        base = self._config.invocation_params.dir if self.flagged(name) else self._config.rootpath
        return base / Path(os.path.expandvars(text)).expanduser()

    def path(self, name: str) -> Path | None:
        return self(name, lambda text: self.resolve(name, text), None)

    def output(self, name: str) -> Path | None:
        return (
            self(name, lambda text: _writable(self.resolve(name, text)), None)
            if self.writes
            else None
        )

    def flagged(self, name: str) -> bool:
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


def _names(text: str) -> list[str]:
    return [name.strip() for name in re.split("[,\n]", text) if name.strip()]


def _targets(text: str, cards: tuple[str, ...]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(_names(text.lower())))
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
