"""What the launcher tells the processes of a sandbox, which all import this as they start."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

VARIABLE = "FITCHECK_SANDBOX"


class Settings(NamedTuple):
    """What the launcher has put into ``VARIABLE``."""

    log: str
    cache: str
    """fitcheck's own cache, in which files last."""
    addresses: list[tuple[str, int]]
    """The allowed hosts, by the names that the user gave."""


_given = os.environ.get(VARIABLE, "")  # a test may empty the environment


@functools.cache
def settings() -> Settings:
    """Return the settings of the sandbox that this process started in."""
    import json

    log, cache, addresses = json.loads(_given)
    return Settings(log, cache, [(host, port) for host, port in addresses])
