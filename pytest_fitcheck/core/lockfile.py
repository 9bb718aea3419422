"""``fitcheck.lock``: the peak of each test in bytes, by source and by kind of device."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from .errors import InvalidInput
from .result import MEASURED, SIMULATED

VERSION = 1

Peaks = dict[str, dict[str, dict[str, int]]]
"""Source, then device, then node id."""


def read_peaks(path: Path) -> Peaks:
    """Empty if there is no file. Raises ``InvalidInput`` for one that must not be overwritten."""
    try:
        raw = path.read_bytes()
    except FileNotFoundError:
        return {MEASURED: {}, SIMULATED: {}}
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    for number, line in enumerate(raw.splitlines(), 1):
        if line.startswith((b"<<<<<<<", b"=======", b">>>>>>>")):
            raise InvalidInput(f"{path} has a merge conflict at line {number}; keep either side")
    try:
        data = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise _damaged(path, str(error)) from None
    version = data.pop("version", None) if isinstance(data, dict) else None
    if type(version) is int and version > VERSION:
        raise InvalidInput(f"{path} has format {version}, from a newer fitcheck; upgrade this one")
    if version != VERSION:
        raise _damaged(path, "it has no version")
    for source, devices in data.items():
        if source not in (MEASURED, SIMULATED) or not _is_table(devices, 2):
            raise _damaged(path, f"{source!r} is not a table of peaks in bytes")
    return {MEASURED: {}, SIMULATED: {}, **data}


def merged(old: Peaks, new: Peaks) -> str:
    """The text of a file with both, one test to a line. Nothing is ever dropped."""
    data: dict[str, Any] = {"version": VERSION}
    for source, devices in old.items():
        fresh = new.get(source, {})
        data[source] = {
            device: dict(sorted({**devices.get(device, {}), **fresh.get(device, {})}.items()))
            for device in sorted({*devices, *fresh})
        }
    return json.dumps(data, indent=1) + "\n"


def _is_table(value: Any, depth: int) -> bool:
    if not depth:
        return type(value) is int and value >= 0
    return isinstance(value, dict) and all(_is_table(inner, depth - 1) for inner in value.values())


def _damaged(path: Path, cause: str) -> InvalidInput:
    return InvalidInput(f"{path} is damaged ({cause}); restore it, or delete it and record again")
