"""What a process in a sandbox can ask of its supervisor. ``native/requests.c`` answers.

Every Python process of a dry run imports this as it starts, so it imports little.
"""

from __future__ import annotations

import os
from collections.abc import Callable


def set_mark() -> int:
    """Note the present state of the files, and return its level for ``roll_back``."""
    return _ask("mark")


def differs_from_mark() -> bool:
    """Return whether any file has been made, changed or removed since the last mark."""
    return bool(_ask("differs"))


def roll_back(level: int) -> bool:
    """Drop all changes since a mark, and return whether that could be done."""
    return bool(_ask(f"back/{level}"))


def lasts(path: os.PathLike[str] | str) -> bool:
    """Return whether a path is outside the private view, so that writing it is real."""
    return bool(_ask(f"lasts{os.path.realpath(path)}"))


def is_outside(host: str, port: int) -> bool:
    """Return whether a numeric address is that of a server which the dry run may not use."""
    return bool(_ask(f"outside/{host} {port}"))


def vouch_for(descriptor: int) -> None:
    """Let a socket connect anywhere, since each request on it is checked."""
    _ask(f"download/{descriptor}")


def _ask(request: str, read_link: Callable[[str], str] = os.readlink) -> int:
    return int(read_link(f"/proc/fitcheck/{request}"))  # bound early, since a test may mock it
