"""The messages between pytest and the child that dry-runs its tests' bodies."""

from __future__ import annotations

import msgspec

from .device import Target


class Start(msgspec.Struct, frozen=True):
    """The first request: collect with pytest's ``arguments``, on the cards of ``target``."""

    arguments: list[str]
    target: Target
    cache_folder: str | None
    """The part of the cache that the sandbox lets the child write."""


class Judge(msgspec.Struct, frozen=True):
    """Dry-run one test, and heal it if that is needed and allowed."""

    nodeid: str
    changes: dict[str, object] = {}
    """The fields that healing for another target has changed already."""
    runs_next: bool = False
    """The real test runs next, so no fixture of the dry run may stay alive."""


class Problem(msgspec.Struct, frozen=True):
    """A file or a class that was skipped, or that failed, as it was collected."""

    nodeid: str
    skipped: bool
    text: str


class Collected(msgspec.Struct, frozen=True):
    """The reply to ``Start``."""

    locations: dict[str, tuple[str, int | None, str]]
    """The node id and the location of each selected test, in order."""
    problems: list[Problem]


class Running(msgspec.Struct, tag=True, frozen=True):
    """A pass through the body starts, and so does its time limit."""


class Restart(msgspec.Struct, tag=True, frozen=True):
    """Earlier tests may have changed this one's verdict, so a new child has to judge it."""


class Judged(msgspec.Struct, tag=True, frozen=True):
    """The reply to ``Judge``."""

    record: dict[str, object]
    """A ``DecisionRecord``."""
    variant: str = ""
    leaked_bytes: int = 0
    spent: bool = False
    """The test left the child unfit for another."""


class Progress(msgspec.Struct, frozen=True):
    """Holds each message that follows a ``Judge``."""

    message: Running | Restart | Judged
