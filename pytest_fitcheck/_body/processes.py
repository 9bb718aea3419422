"""Noticing the processes that a body starts, and which of them fail."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from .._core import patches


class Started:
    """The processes that were started within ``watching``."""

    def __init__(self) -> None:
        self._processes: list[object] = []

    def __bool__(self) -> bool:
        return bool(self._processes)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def note(
            start: Callable[..., None], process: object, /, *args: object, **kwargs: object
        ) -> None:
            start(process, *args, **kwargs)
            self._processes.append(process)

        targets = ("subprocess:Popen.__init__", "multiprocessing.process:BaseProcess.start")
        with patches.patched({target: patches.around(target, note) for target in targets}):
            yield

    def failure(self) -> str | None:
        """Return the first process that exited with an error, in words."""
        for process in self._processes:
            with contextlib.suppress(ValueError):  # it is closed
                status = getattr(process, "returncode", None) or getattr(process, "exitcode", None)
                if status and status > 0:
                    command = getattr(process, "args", None) or getattr(process, "name", "")
                    text = (
                        " ".join(map(str, command)) if isinstance(command, list) else str(command)
                    )
                    return f"a process that it started ({text[:80]}) exited with status {status}"
        return None
