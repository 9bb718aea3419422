"""A Python process that exchanges lines with this one, and cannot outlive it."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil

from ..._core.channel import PREFIX
from ..._core.device import COMMAND_VARIABLE
from ..._core.errors import Undecidable
from ..._core.hardware import host
from ..._core.protocol import Ended, Envelope, Reply, decode, encode
from ..._core.units import MIB, format_size
from .launcher import Launcher

_LOG = logging.getLogger("pytest_fitcheck")
_POLL_SECONDS = 0.1
_LIST_SECONDS = 1.0  # finding a process's children reads all of /proc
_BOOTSTRAP = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); from {} import main; main()"
_ENDED = b'{"type": "Ended"'
_RAM_MARGIN = 256 * MIB


def free_ram_for_child() -> int:
    """Return the bytes by which a child may grow now, which leaves the machine a margin."""
    return max(host.ram()[1] - _RAM_MARGIN, _RAM_MARGIN)


class ForkEnded(Undecidable):
    """The fork that was to reply has ended, and the process that made it has replied instead."""

    def __init__(self, message: str, can_go_on: bool) -> None:
        super().__init__(message, transient=True)
        self.can_go_on = can_go_on


class Process:
    """Runs the ``main`` function of a module, which calls ``open_channel``.

    The process takes the launcher over, and closes it.
    """

    def __init__(
        self,
        module: str,
        launcher: Launcher,
        environ: Mapping[str, str],
        import_path: Sequence[object],
        folder: Path | None = None,
    ) -> None:
        self.launcher = launcher
        paths = json.dumps([*map(str, import_path)])
        with contextlib.ExitStack() as on_error:
            on_error.callback(launcher.close)
            self._log = on_error.enter_context(tempfile.TemporaryFile())
            command = [sys.executable, "-c", _BOOTSTRAP.format(module), paths]
            # Under ``run``, this child is no part of the command's own pass.
            environ = {k: v for k, v in environ.items() if k != COMMAND_VARIABLE}
            self._process = launcher.start(command, environ, folder, log=self._log)
            on_error.pop_all()
        self.pid = self._process.pid
        self._family: list[psutil.Process] = []
        self._listed_at = -_LIST_SECONDS
        self._replies: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, args=[self._process.stdout], daemon=True).start()
        _LOG.debug("child %d started", self.pid)

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def exchange(
        self,
        envelope: Envelope | None,
        reply: type[Reply],
        timeout: float,
        ram: int | None,
        tick: Callable[[], None],
    ) -> Reply:
        """Send a message, if any, and return the reply. Call ``tick`` while waiting for it.

        Raise ``Undecidable`` if the process dies, hangs, or grows by more than ``ram`` bytes.
        """
        if envelope:
            self._send(envelope)
        deadline, start = time.monotonic() + timeout, self._resident() if ram else 0
        while True:
            with contextlib.suppress(queue.Empty):
                line = self._replies.get(timeout=_POLL_SECONDS)
                if line is None:
                    raise self._crash_error()
                if line.startswith(_ENDED):
                    ended = decode(line, Ended)
                    raise ForkEnded(self._crash_words(ended.status), ended.can_go_on)
                return decode(line, reply)
            tick()
            if not self.is_alive() and self._replies.empty():
                raise self._crash_error()
            if time.monotonic() > deadline:
                message = f"the dry run timed out after {timeout:g} s (fitcheck_timeout)"
                raise Undecidable(message, transient=True)
            if ram is not None and self._resident() - start > ram:
                message = (
                    f"the dry run was stopped before it used up the {format_size(ram)} of free RAM"
                )
                raise Undecidable(message, transient=True)

    def finish(self, timeout: float) -> None:
        """Close the process's input, and give it some time to exit by itself."""
        assert self._process.stdin is not None
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._process.stdin.close()
            self._process.wait(timeout)

    def close(self) -> None:
        """End the process and all that it started, and wait until they are gone."""
        _LOG.debug("child %d is ended", self.pid)
        self.launcher.close()
        self._process.kill()  # in case its guard has been killed
        self._process.wait()
        self.finish(0)
        self._log.close()

    def _send(self, envelope: Envelope) -> None:
        asked = getattr(envelope.message, "question", envelope.message)
        test, how = getattr(getattr(asked, "subject", 0), "nodeid", ""), getattr(asked, "how", "")
        _LOG.debug("child %d is asked: %s %s %s", self.pid, type(asked).__name__, test, how)
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):  # it has died, which the wait for its reply reports
            self._process.stdin.write(encode(envelope) + b"\n")
            self._process.stdin.flush()

    def _read(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                if line.startswith(PREFIX):
                    self._replies.put(line[len(PREFIX) :])
        self._replies.put(None)

    def _resident(self) -> int:
        """Return the RAM of the process and its children, without the files that they all map."""
        if time.monotonic() > self._listed_at + _LIST_SECONDS:
            self._listed_at = time.monotonic()
            with contextlib.suppress(psutil.Error):
                worker = psutil.Process(self.pid)
                self._family = [worker, *worker.children(recursive=True)]
        total = 0
        for process in self._family:
            with contextlib.suppress(psutil.Error):
                memory = process.memory_info()
                total += memory.rss - getattr(memory, "shared", 0)
        return total

    def _crash_error(self) -> Undecidable:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        return Undecidable(self._crash_words(self._process.returncode), transient=True)

    def _crash_words(self, status: int) -> str:
        """Return the words for a process that has died, with its status and its last output."""
        names = {-member.value: member.name for member in signal.Signals}
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 2000, 0))
        lines = self._log.read().decode("utf-8", "replace").strip().splitlines()
        last = "".join(char for char in "".join(lines[-1:]) if char.isprintable())[-200:]
        message = f"the worker crashed ({names.get(status, f'exit status {status}')})"
        return f"{message}; its last output: {last}" if last else message
