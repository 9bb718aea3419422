"""Waiting for several children at once, each in a thread of its own."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import TypeVar

from ..._control.prober import Progress

POLL_SECONDS = 0.1
_Value = TypeVar("_Value")


class Threads:
    """Runs calls side by side. Only the thread that waits for them writes to the terminal."""

    def __init__(self, progress: Progress) -> None:
        self.status = ""
        """What the calls are doing, in words."""
        self.stopping = threading.Event()
        """Set once a call has raised, or the user has interrupted."""
        self._progress, self._is_running = progress, False

    def run(self, calls: Sequence[Callable[[], _Value]], most: int) -> list[_Value]:
        """Return the results of the calls, of which ``most`` run at once. An error stops all."""
        started, self._is_running = time.monotonic(), True
        self.stopping.clear()
        try:
            with futures.ThreadPoolExecutor(most) as pool:
                try:
                    pending = set(submitted := [pool.submit(call) for call in calls])
                    while pending:
                        done, pending = futures.wait(pending, POLL_SECONDS)
                        for future in done:
                            future.result()
                        self._progress(self.status, time.monotonic() - started)
                except BaseException:
                    self.stopping.set()
                    raise
        finally:
            self._is_running = False
            self._progress(None, 0)
        return [future.result() for future in submitted]

    def tick(self) -> None:
        """End the call that this thread runs, if it has to stop."""
        if self.stopping.is_set():
            raise futures.CancelledError

    def show(self, what: str | None, seconds: float) -> None:
        """The ``Progress`` for code that may or may not be running in such a thread."""
        if not self._is_running:
            self._progress(what, seconds)
        elif what:
            self.status = what
            self.tick()
