"""The worker process, seen from the process that asks it questions."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from ..._core import protocol
from ..._core.device import BODY_VARIABLE, Device
from ..._core.errors import InvalidInput, Undecidable, Unsupported
from ..._core.user_code.encoding import EncodedWorkload
from .launcher import Launcher
from .process import Process

_INSIDE = "FITCHECK_WORKER"
_FIXED = {
    _INSIDE: "1",
    BODY_VARIABLE: "",  # a worker computes with real values, even if a body's child starts it
    "PYTHONWARNINGS": "ignore",
    # Else a from_pretrained in a model function may ask the Hub to open a pull message.
    "DISABLE_SAFETENSORS_CONVERSION": "1",
}
# Libraries read these as they are imported, so a change takes a new process.
_READ_AT_START = ("HF_", "HUGGINGFACE_", "TRANSFORMERS_", "XDG_", "CUDA_VISIBLE", "USE_HUB_KERNELS")


class Worker:
    """A process that answers messages. It starts on the first, and again after a crash.

    With a ``card``, it has ``count`` such virtual cards to itself.
    """

    def __init__(
        self, environ: Mapping[str, str] | None = None, card: Device | None = None, count: int = 1
    ) -> None:
        self._card, self._count = card, count
        self._environ = dict(environ or {})
        self._running: _Process | None = None
        self.turn = threading.Lock()
        """Held by the thread whose messages it is answering."""

    def ask(
        self,
        message: protocol.Message,
        reply_type: type[protocol.Reply],
        *,
        timeout: float,
        ram_limit: int | None = None,
        tick: Callable[[], None] = lambda: None,
    ) -> protocol.Reply:
        """Return the reply to ``message``. ``tick`` is called while waiting for it.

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
        workload = _workload_in(message)
        compiles = bool(workload and workload.fields["compile"])
        if self._running and not self._running.serves(variables, place, compiles=compiles):
            self.close()
        try:
            self._running = self._running or _Process(
                Launcher(self._card, self._count), environ, variables
            )
            self._running.ran_eagerly |= not compiles
            if workload and workload.has_user_code:
                self._running.project = place
            environ = self._running.launcher.environment(environ)
            envelope = protocol.Envelope(message, environ, place[0], place[1:])
            reply = self._running.exchange(envelope, reply_type, timeout, ram_limit, tick)
        except BaseException as error:
            self.close()
            if isinstance(error, Unsupported):
                raise Undecidable(
                    f"the virtual GPU cannot start: {error}", transient=True
                ) from error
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
            running.close()


def _workload_in(message: protocol.Message) -> EncodedWorkload | None:
    if isinstance(message, protocol.Ask):
        return protocol.step_of(message.question).workload
    return message.workload if isinstance(message, protocol.ImportLibraries) else None


class _Process(Process):
    """One life of a worker, and what it has done that bears on the messages that it can take."""

    def __init__(
        self, launcher: Launcher, environ: Mapping[str, str], variables: Mapping[str, str]
    ) -> None:
        super().__init__("pytest_fitcheck._worker.serve", launcher, environ, sys.path)
        self.project: list[str] | None = None
        """The working folder and import path of the user's code, once it has imported any."""
        self.ran_eagerly = False
        """An eager simulation replaces methods of torch, and dynamo may remember those for good."""
        self._variables = variables

    def serves(self, variables: Mapping[str, str], place: list[str], *, compiles: bool) -> bool:
        """Return whether it would answer such a message as a new process would."""
        usable = self.is_alive() and not (compiles and self.ran_eagerly)
        return usable and variables == self._variables and self.project in (None, place)
