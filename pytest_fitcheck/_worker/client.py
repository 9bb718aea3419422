"""The worker process, seen from the process that asks it questions."""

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
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, TypeVar

import psutil

from .._core.errors import InvalidInput, Undecidable
from .._core.units import format_size
from .._user_code.encoding import EncodedWorkload
from . import protocol

_LOG = logging.getLogger("pytest_fitcheck")
_Reply = TypeVar("_Reply", protocol.Inspected, protocol.Imported, protocol.Answer)
_INSIDE = "FITCHECK_WORKER"
_FIXED = {
    _INSIDE: "1",
    "PYTHONWARNINGS": "ignore",
    # Else a from_pretrained in a model function may ask the Hub to open a pull request.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
}
_POLL_SECONDS = 0.1
_BOOTSTRAP = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); "
    "from pytest_fitcheck._worker.serve import main; main()"
)
# Its input closes when this process dies, however it dies. Unlike a thread of the worker,
# it cannot be held up by a kernel that never returns.
_GUARD = "import os, sys; sys.stdin.read(); getattr(os, 'killpg', os.kill)(int(sys.argv[1]), 9)"
# Libraries read these as they are imported, so a change takes a new process.
_READ_AT_START = ("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "XDG_", "CUDA_VISIBLE", "USE_HUB_KERNELS")


class Worker:
    """A process that answers requests. It starts on the first, and again after a crash."""

    def __init__(self, environ: Mapping[str, str] | None = None) -> None:
        self._environ = dict(environ or {})
        self._running: _Process | None = None

    def ask(
        self,
        request: protocol.Request,
        reply_type: type[_Reply],
        *,
        timeout: float,
        ram_limit: int | None = None,
        tick: Callable[[], None] = lambda: None,
    ) -> _Reply:
        """Return the reply to ``request``. ``tick`` is called while waiting for it.

        Raise ``Undecidable`` if the worker dies, hangs, or grows by more than ``ram_limit``.
        """
        if os.environ.get(_INSIDE):
            raise InvalidInput(
                "fitcheck was called while a dry run imported this file; move the call into a "
                "test or under `if __name__ == '__main__':`"
            )
        environ = {**os.environ, **self._environ, **_FIXED}
        variables = {k: v for k, v in environ.items() if k.startswith(_READ_AT_START)}
        place = [str(Path.cwd()), *map(str, sys.path)]
        workload = _workload_in(request)
        compiles = bool(workload and workload.fields["compile"])
        if self._running and not self._running.serves(variables, place, compiles=compiles):
            self.close()
        try:
            self._running = self._running or _Process(environ, variables)
            self._running.ran_eagerly |= not compiles
            if workload and workload.has_user_code:
                self._running.project = place
            envelope = protocol.Envelope(request, environ, place[0], place[1:])
            reply = protocol.decode(
                self._running.exchange(envelope, timeout, ram_limit, tick), reply_type
            )
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise Undecidable(f"the worker did not start: {error}", transient=True) from error
            raise
        if isinstance(reply, protocol.Answer) and reply.spent:
            self.close()
        return reply

    def close(self) -> None:
        """End the process and its children, and wait until they are gone."""
        running, self._running = self._running, None
        if running:
            running.kill()


def _workload_in(request: protocol.Request) -> EncodedWorkload | None:
    if isinstance(request, protocol.Ask):
        return request.question.subject.workload
    return request.workload if isinstance(request, protocol.ImportLibraries) else None


class _Process:
    """One life of a worker, with the guard that kills it if this process dies."""

    def __init__(self, environ: Mapping[str, str], variables: Mapping[str, str]) -> None:
        self.project: list[str] | None = None
        """The working folder and import path of the user's code, once it has imported any."""
        self.ran_eagerly = False
        """An eager simulation replaces methods of torch, and dynamo may remember those for good."""
        self._variables = variables
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (kill closes it)
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOTSTRAP, json.dumps([str(entry) for entry in sys.path])],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environ,
            start_new_session=True,
        )
        self._guard = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _GUARD, str(self._process.pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._replies: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        threading.Thread(target=self._read, args=[self._process.stdout], daemon=True).start()
        _LOG.debug("worker %d started", self._process.pid)

    def serves(self, variables: Mapping[str, str], place: list[str], *, compiles: bool) -> bool:
        """Return whether it would answer such a request as a new process would."""
        usable = self._process.poll() is None and not (compiles and self.ran_eagerly)
        return usable and variables == self._variables and self.project in (None, place)

    def exchange(
        self, envelope: protocol.Envelope, timeout: float, ram: int | None, tick: Callable[[], None]
    ) -> bytes:
        """Send a request and return the reply's line. Raise ``Undecidable`` if none comes."""
        assert self._process.stdin is not None
        asked = getattr(envelope.request, "question", envelope.request)
        _LOG.debug("worker %d is asked: %s", self._process.pid, type(asked).__name__)
        deadline, start = time.monotonic() + timeout, self._resident()
        with contextlib.suppress(OSError):  # a dead worker is reported below
            self._process.stdin.write(protocol.encode(envelope) + b"\n")
            self._process.stdin.flush()
        while True:
            with contextlib.suppress(queue.Empty):
                line = self._replies.get(timeout=_POLL_SECONDS)
                if line is None:
                    raise self._crash_error()
                return line
            tick()
            if self._process.poll() is not None and self._replies.empty():
                raise self._crash_error()
            if time.monotonic() > deadline:
                message = f"the dry run timed out after {timeout:g} s (fitcheck_timeout)"
                raise Undecidable(message, transient=True)
            if ram is not None and self._resident() - start > ram:
                message = (
                    f"the dry run was stopped before it used up the {format_size(ram)} of free RAM"
                )
                raise Undecidable(message, transient=True)

    def kill(self) -> None:
        _LOG.debug("worker %d is ended", self._process.pid)
        children = []
        with contextlib.suppress(psutil.Error):
            if self._process.poll() is None:
                children = psutil.Process(self._process.pid).children(recursive=True)
        if sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        for process in (self._process, self._guard):
            process.kill()
            process.wait()
            with contextlib.suppress(OSError):
                assert process.stdin is not None
                process.stdin.close()
        self._log.close()

    def _read(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                if line.startswith(protocol.PREFIX):
                    self._replies.put(line[len(protocol.PREFIX) :])
        self._replies.put(None)

    def _resident(self) -> int:
        """Return the RAM of the worker and its ranks, without the files that they all map."""
        total = 0
        with contextlib.suppress(psutil.Error):
            worker = psutil.Process(self._process.pid)
            for process in (worker, *worker.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    memory = process.memory_info()
                    total += memory.rss - getattr(memory, "shared", 0)
        return total

    def _crash_error(self) -> Undecidable:
        """Return the error for a worker that has died, with its status and its last output."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        status = self._process.returncode
        names = {-member.value: member.name for member in signal.Signals}
        self._log.seek(max(self._log.seek(0, os.SEEK_END) - 2000, 0))
        lines = self._log.read().decode("utf-8", "replace").strip().splitlines()
        last = "".join(char for char in "".join(lines[-1:]) if char.isprintable())[-200:]
        message = f"the worker crashed ({names.get(status, f'exit status {status}')})"
        return Undecidable(
            f"{message}; its last output: {last}" if last else message, transient=True
        )
