"""The child pytest that dry-runs bodies on one target's virtual cards, seen from its parent."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..._core import protocol
from ..._core.device import BODY_VARIABLE, Target
from ..._core.errors import Undecidable, Unsupported
from ..._core.findings import (
    LINE_FILE,
    describe_refusals,
    listed,
    log_size,
    read_findings,
    take_waits,
)
from ..._core.protocol import Answer, Collected, Conditions, Question, Reply
from ..._core.user_code.dependencies import FILE, Dependencies, state_of
from ..cache import digest
from .allowed import Allowed
from .build import built_folder
from .launcher import Launcher
from .process import Process, free_ram_for_child
from .rank_watch import RankWatch

_COLLECT_SECONDS, _FINISH_SECONDS = 900.0, 60.0
_XDIST_VARIABLES = "PYTEST_XDIST_"


@dataclass(frozen=True)
class Invocation:
    """How the user started pytest, which is how the child starts too."""

    arguments: Sequence[str]
    folder: Path
    environ: Mapping[str, str]
    ini_file: Path | None
    allowed: Allowed
    timeout: float


class BodyChild:
    """Starts when it is first needed, and again after a pass that it did not survive."""

    def __init__(self, invocation: Invocation, target: Target) -> None:
        self.target, self.timeout = target, invocation.timeout
        self.identity = ""
        """A digest of all that went into the tests as collected. ``collected`` sets it."""
        self._invocation = invocation
        self._import_path = list(sys.path)
        self._process: Process | None = None
        self._collected: Collected | None = None
        self._tests_run: set[str] = set()

    def collected(self, tick: Callable[[], None]) -> Collected:
        """Return the tests as collected on the cards. Raise ``Undecidable`` if that fails."""
        if self._process is None or self._collected is None:
            try:
                self._collected = self._start(tick)
            except BaseException as error:
                self.close(at_once=True)
                if isinstance(error, Unsupported | OSError):
                    raise Undecidable(f"the virtual GPU cannot start: {error}") from error
                raise
        return self._collected

    def ask(self, question: Question, conditions: Conditions, tick: Callable[[], None]) -> Answer:
        """Return the child's answer. Raise ``Undecidable`` if it cannot give one."""
        assert isinstance(question.subject, protocol.CollectedTest)
        nodeid = question.subject.nodeid
        if (
            isinstance(question, protocol.Request)
            and question.how.fresh
            and self._tests_run - {nodeid}
        ):
            self.close()
        if nodeid not in self.collected(tick).locations:
            raise Undecidable("no test of this name is collected on the virtual cards")
        self._tests_run.add(nodeid)
        ask = protocol.Ask(question, conditions, free_ram_for_child())
        answer = self._exchange(ask, Answer, self.timeout, tick)
        if answer.spent:
            self.close()
        return answer

    def states(self, names: list[str]) -> Dependencies:
        """Return the states of dependencies in the child's environment and import path, or none."""
        with contextlib.suppress(Undecidable):  # the question that follows reports it
            if names:
                self.collected(lambda: None)
                read = protocol.ReadStates(names)
                return self._exchange(read, protocol.States, self.timeout).dependencies
        return {}

    def close(self, *, at_once: bool = False) -> None:
        """End the child, after its fixtures' teardown unless ``at_once``, and remove its cards."""
        process, self._process, self._tests_run = self._process, None, set()
        if process:
            with contextlib.closing(process):
                process.finish(0 if at_once else _FINISH_SECONDS)

    def _start(self, tick: Callable[[], None]) -> Collected:
        target, invocation = self.target, self._invocation
        card = dataclasses.replace(target.device, total_bytes=target.capacity_bytes)
        environ = {
            k: v for k, v in invocation.environ.items() if not k.startswith(_XDIST_VARIABLES)
        }
        environ["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(target.count)))
        # Else transformers may ask the Hub to convert a checkpoint, which opens a pull request.
        environ |= {BODY_VARIABLE: "1", "DISABLE_SAFETENSORS_CONVERSION": "1"}
        launcher = Launcher(card, target.count, invocation.allowed)
        module = "pytest_fitcheck._body.child"
        import_path = [*self._import_path, built_folder()]  # torch finds the entry points there
        self._process = Process(module, launcher, environ, import_path, invocation.folder)
        collect = protocol.Collect(list(invocation.arguments), target)
        collected = self._exchange(collect, Collected, max(self.timeout, _COLLECT_SECONDS), tick)
        if collected.failure:
            raise Undecidable(collected.failure)
        arguments = [argument for argument in invocation.arguments if "--fitcheck" not in argument]
        options = [
            arguments,
            environ.get("PYTEST_ADDOPTS"),
            state_of(f"{FILE}{invocation.ini_file}"),
        ]
        place = [target.count, str(invocation.folder), invocation.allowed]
        self.identity = digest([collected.dependencies, options, place])
        return collected

    def _exchange(
        self,
        message: protocol.Message,
        reply: type[Reply],
        timeout: float,
        tick: Callable[[], None] = lambda: None,
    ) -> Reply:
        """Return the child's reply. If there is none, say what its test was waiting for."""
        assert self._process is not None
        folder, ram = self._process.launcher.folder, free_ram_for_child()
        ranks, start = RankWatch(self._process.pid, ram), log_size(folder)

        def check_and_tick() -> None:
            ranks.check()
            tick()

        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close, at_once=True)
            try:
                envelope = protocol.Envelope(message)
                answer = self._process.exchange(envelope, reply, timeout, ram, check_and_tick)
            except Undecidable as error:
                raise Undecidable(f"{error}{_waits(folder, start)}", transient=True) from error
            on_error.pop_all()
        return answer


def _waits(folder: Path, start: int) -> str:
    """Return the end of a sentence on a lost pass: its line, its waits and its refusals."""
    words, findings = "", read_findings(folder, start)
    with contextlib.suppress(FileNotFoundError):
        line = (folder / LINE_FILE).read_text("utf-8", "replace").partition("\n")[0]
        words += f", at {line}" if line else ""
    if waits := take_waits(folder):
        words += f", while {listed(waits)}"
    if refusals := findings.refused or findings.aside:
        words += f"; {describe_refusals(refusals)}"
    return words
