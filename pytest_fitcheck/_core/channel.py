"""The lines that a child exchanges with its parent, seen from the child."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import IO

PREFIX = b"fitcheck:"
"""Tells a reply from whatever a start-up script has printed."""


def open_channel() -> tuple[IO[bytes], Callable[[bytes], None]]:
    """Return this process's requests and a function that sends a reply.

    From then on, whatever it prints goes to its log, and no other code can read a request.
    """
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def reply(line: bytes) -> None:
        replies.write(b"\n" + PREFIX + line + b"\n")
        replies.flush()

    return requests, reply
