"""The child that dry-runs bodies on one target's virtual cards, seen from pytest's process."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

import pytest

from ..._body.patches import BODY_VARIABLE
from ..._core import body_protocol as protocol
from ..._core.body_protocol import Collected, Judge, Judged
from ..._core.device import Target
from ..._core.errors import Undecidable, Unsupported
from ..._core.findings import describe_refusals, listed, log_size, read_findings, take_waits
from ..._core.protocol import decode, encode
from ..._frontend.plugin.settings import Settings
from ..prober import free_ram_for_worker
from .launcher import Launcher
from .process import Process
from .rank_watch import RankWatch

_COLLECT_SECONDS, _FINISH_SECONDS = 900.0, 60.0
_XDIST_VARIABLES = "PYTEST_XDIST_"


class BodyChild:
    """Starts when it is first needed, and again after a test that it did not survive."""

    def __init__(
        self, config: pytest.Config, target: Target, settings: Settings, environ: Mapping[str, str]
    ) -> None:
        self._config, self._target, self._timeout = config, target, settings.checker.timeout
        self._allowed, cache = settings.allowed, settings.checker.cache_folder
        self._cache_folder = cache and cache / "bodies"  # the user may keep other files beside it
        self._environ = {k: v for k, v in environ.items() if not k.startswith(_XDIST_VARIABLES)}
        self._import_path = list(sys.path)
        self._running: tuple[Process, Collected] | None = None
        self._folder: Path | None = None
        self._cleanup = contextlib.ExitStack()

    def collected(self, tick: Callable[[], None]) -> Collected:
        """Return the tests as collected on the cards. Raise ``Undecidable`` if that fails."""
        return self._started(tick)[1]

    def judge(self, request: Judge, tick: Callable[[], None]) -> Judged:
        """Return a test's verdict. Raise ``Undecidable`` if the child cannot give one."""
        process, collected = self._started(tick)
        if request.nodeid not in collected.locations:
            raise Undecidable("no test of this name is collected on the virtual cards")
        assert self._folder is not None
        start = log_size(self._folder)
        process.send(encode(request))
        message: object = protocol.Running()
        try:
            while isinstance(message, protocol.Running):
                message = decode(self._receive(process, start, tick), protocol.Progress).message
        except BaseException:
            self.close(at_once=True)
            raise
        if not isinstance(message, Judged) or message.spent:
            self.close()
        return message if isinstance(message, Judged) else self.judge(request, tick)

    def close(self, *, at_once: bool = False) -> None:
        """End the child, after its fixtures' teardown unless ``at_once``, and remove its cards."""
        running, self._running = self._running, None
        with self._cleanup:
            if running and not at_once:
                running[0].finish(_FINISH_SECONDS)

    def _receive(self, process: Process, start: int, tick: Callable[[], None]) -> bytes:
        """Return the child's next line. If there is none, say what its test was waiting for."""
        assert self._folder is not None
        ram = free_ram_for_worker()
        ranks = RankWatch(process.pid, ram)

        def check_and_tick() -> None:
            ranks.check()
            tick()

        try:
            return process.receive(self._timeout, ram, check_and_tick)
        except Undecidable as error:
            message, findings = str(error), read_findings(self._folder, start)
            if waits := take_waits(self._folder):
                message += f", while {listed(waits)}"
            if refusals := findings.refused or findings.aside:
                message += f"; {describe_refusals(refusals)}"
            raise Undecidable(message, transient=True) from error

    def _started(self, tick: Callable[[], None]) -> tuple[Process, Collected]:
        if self._running is None:
            try:
                self._running = self._start(tick)
            except BaseException as error:
                self.close()
                if isinstance(error, Unsupported | OSError):
                    raise Undecidable(f"the virtual GPU cannot start: {error}") from error
                raise
        return self._running

    def _start(self, tick: Callable[[], None]) -> tuple[Process, Collected]:
        target, invocation = self._target, self._config.invocation_params
        card = dataclasses.replace(target.device, total_bytes=target.capacity_bytes)
        launcher = Launcher(card, target.count, self._allowed, self._cache_folder)
        self._cleanup.callback(launcher.close)
        self._folder = launcher.machine.folder
        environ = launcher.environment(self._environ)
        environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(target.count)))
        # Else transformers may ask the Hub to convert a checkpoint, which opens a pull request.
        environ |= {BODY_VARIABLE: "1", "DISABLE_SAFETENSORS_CONVERSION": "1"}
        import_path = [*self._import_path, launcher.machine.library_folder]
        module = "pytest_fitcheck._body.child"
        process = Process(module, environ, import_path, invocation.dir, launcher.command)
        self._cleanup.callback(process.kill)
        arguments = [str(argument) for argument in invocation.args]
        if self._config.pluginmanager.has_plugin("pytest_cov"):
            arguments.insert(0, "--no-cov")
        cache = str(self._cache_folder) if self._cache_folder else None
        process.send(encode(protocol.Start(arguments, target, cache)))
        timeout = max(self._timeout, _COLLECT_SECONDS)
        return process, decode(process.receive(timeout, free_ram_for_worker(), tick), Collected)
