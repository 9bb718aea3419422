"""What the user lets a dry run really write or use."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from ..._core.errors import InvalidInput

_ADDRESS = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+)):([0-9]{1,5})", re.IGNORECASE)
_LAST_PORT = 65535


@dataclass(frozen=True)
class Allowed:
    """The value of ``--fitcheck-allow`` or ``run --allow``."""

    paths: tuple[str, ...] = ()
    """Files, folders and socket files, with no links in them. A folder to make ends in a slash."""
    addresses: tuple[tuple[str, int], ...] = ()
    everything: bool = False
    """There is no sandbox."""


def parse_allowed(entries: Iterable[str], resolve: Callable[[str], Path]) -> Allowed:
    """Sort entries into addresses and paths. Raise ``InvalidInput`` for one that is neither."""
    paths, addresses, everything = [], [], False
    for entry in entries:
        address = _ADDRESS.fullmatch(entry)
        if entry.lower() == "all":
            everything = True
        elif address and 0 < int(address[3]) <= _LAST_PORT:
            addresses.append(((address[1] or address[2]).lower(), int(address[3])))
        elif ":" in entry.partition("/")[0]:
            raise InvalidInput(
                f"{entry!r} is not a HOST:PORT, such as localhost:5432 or [::1]:8000; "
                "if it is a path, start it with ./"
            )
        else:
            paths.append(_checked_path(entry, resolve(entry).resolve()))
    return Allowed(tuple(paths), tuple(addresses), everything)


def _checked_path(entry: str, path: Path) -> str:
    """Return an entry's path, which ends in a slash if the entry does."""
    if "*" in entry and not path.exists():
        raise InvalidInput(f"{entry!r} is a pattern, which cannot be allowed; name its folder")
    folders = [path, *path.parents] if entry.endswith("/") else path.parents
    if file := next((each for each in folders if each.exists() and not each.is_dir()), None):
        raise InvalidInput(f"{entry!r} cannot be allowed, since {file} is not a folder")
    return f"{path}/" if entry.endswith("/") else str(path)
