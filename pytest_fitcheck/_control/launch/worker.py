"""The worker process, seen from the process that asks it questions."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeVar

from ..._core import protocol
from ..._core.errors import InvalidInput, Undecidable
from ..._core.user_code.encoding import EncodedWorkload
from .process import Process

_LOG = logging.getLogger("pytest_fitcheck")
_Reply = TypeVar("_Reply", protocol.Inspected, protocol.Imported, protocol.Answer)
_INSIDE = "FITCHECK_WORKER"
_FIXED = {
    _INSIDE: "1",
    "FITCHECK_BODY": "",  # a worker computes with real values, even if a body's child starts it
    "PYTHONWARNINGS": "ignore",
    # Else a from_pretrained in a model function may ask the Hub to open a pull request.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
}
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


class _Process(Process):
    """One life of a worker, and what it has done that bears on the requests that it can take."""

    def __init__(self, environ: Mapping[str, str], variables: Mapping[str, str]) -> None:
        super().__init__("pytest_fitcheck._worker.serve", environ, sys.path)
        self.project: list[str] | None = None
        """The working folder and import path of the user's code, once it has imported any."""
        self.ran_eagerly = False
        """An eager simulation replaces methods of torch, and dynamo may remember those for good."""
        self._variables = variables

    def serves(self, variables: Mapping[str, str], place: list[str], *, compiles: bool) -> bool:
        """Return whether it would answer such a request as a new process would."""
        usable = self.is_alive() and not (compiles and self.ran_eagerly)
        return usable and variables == self._variables and self.project in (None, place)

    def exchange(
        self, envelope: protocol.Envelope, timeout: float, ram: int | None, tick: Callable[[], None]
    ) -> bytes:
        """Send a request and return the reply's line. Raise ``Undecidable`` if none comes."""
        asked = getattr(envelope.request, "question", envelope.request)
        _LOG.debug("worker %d is asked: %s", self.pid, type(asked).__name__)
        self.send(protocol.encode(envelope))
        return self.receive(timeout, ram, tick)
