"""Byte counts as people write and read them."""

from __future__ import annotations

import re
from decimal import Decimal

from .errors import LARGEST_SIZE, InvalidInput, nearest

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40

_BINARY = {"EiB": TIB << 20, "PiB": TIB << 10, "TiB": TIB, "GiB": GIB, "MiB": MIB, "KiB": KIB}
_UNITS = {**_BINARY, "TB": 10**12, "GB": 10**9, "MB": 10**6, "kB": 10**3, "B": 1}
_SPELLING = {name.lower(): name for name in _UNITS}
_SIZE = re.compile(r"\s*(\d+(?:\.\d*)?|\.\d+)\s*([A-Za-z]*)\s*")


def parse_size(value: object) -> int:
    """Return the bytes in ``"12GiB"``, ``"1.5 GB"`` or a number, or raise ``InvalidInput``.

    A bare number under 1 KiB is refused: whoever writes ``12`` means gigabytes.
    """
    match = _SIZE.fullmatch(str(value))
    if match is None:
        raise InvalidInput(f"{value!r} is not a size; write a number and a unit, as in '12GiB'")
    number, unit = match.groups()
    if unit and unit.lower() not in _SPELLING:
        usual = [name for name in _SPELLING if _UNITS[_SPELLING[name]] <= TIB]
        close = nearest(unit + "ib" if len(unit) == 1 else unit, usual)
        better = _SPELLING[close[0]] if close else "GiB"
        raise InvalidInput(f"unknown unit in size {value!r}; did you mean '{number}{better}'?")
    size = int(Decimal(number) * _UNITS[_SPELLING[unit.lower() or "b"]])
    if size <= 0:
        raise InvalidInput(f"size {value!r} must be more than zero")
    if size > LARGEST_SIZE:
        raise InvalidInput(f"a size can be at most {format_size(LARGEST_SIZE)}")
    if not unit and size < KIB:
        raise InvalidInput(f"size {value!r} has no unit; did you mean '{number}GiB'?")
    return size


def format_size(size: int | None, *, digits: int = 1) -> str:
    """Return a size as in ``"14.6 GiB"``, or ``"unknown"`` for ``None``."""
    if size is None:
        return "unknown"
    for unit, scale in _BINARY.items():
        if size >= scale:
            return f"{size / scale:.{digits}f} {unit}"
    return f"{size} B"


def format_apart(first: int, second: int) -> tuple[str, str]:
    """Format two sizes with as many decimals, up to three, as it takes to tell them apart."""
    for digits in (1, 2, 3):
        pair = format_size(first, digits=digits), format_size(second, digits=digits)
        if pair[0] != pair[1] or first == second:
            break
    return pair


def round_up(size: int, multiple: int) -> int:
    """Return the smallest multiple of ``multiple`` that is at least ``size``."""
    return -(-size // multiple) * multiple
