"""Dry-running the body of a test that is marked ``body=True``, for the process that will run it."""

from __future__ import annotations

import functools
import os
import time

import pytest

from ..._control.body_prober import BodyProber
from ..._control.cache import Cache
from ..._control.checker import Checker
from ..._control.decide.fallback_search import Probe
from ..._control.launch.body_child import BodyChild, Invocation
from ..._control.launch.sandbox import why_no_sandbox
from ..._control.prober import Progress
from ..._core.device import Target
from ..._core.errors import Undecidable
from ..._core.result import DECLARED, Outcome, Result
from ..._core.workload import Workload
from .settings import Settings


def invocation_of(config: pytest.Config, settings: Settings) -> Invocation:
    """Return how this run was started, as of now, for the children that collect its tests again."""
    arguments = [str(argument) for argument in config.invocation_params.args]
    if config.pluginmanager.has_plugin("pytest_cov"):
        arguments.insert(0, "--no-cov")
    folder, timeout = config.invocation_params.dir, settings.checker.timeout
    return Invocation(
        arguments, folder, dict(os.environ), config.inipath, settings.allowed, timeout
    )


class MarkedBodies:
    """Keeps a child for each target, from the first marked test that needs it to the run's end."""

    def __init__(
        self, config: pytest.Config, settings: Settings, checker: Checker, progress: Progress
    ) -> None:
        self._config, self._checker, self._progress = config, checker, progress
        self._invocation = invocation_of(config, settings)
        self._children: dict[str, BodyChild] = {}

    def probe(self, nodeid: str, marked: Workload, target: Target) -> Probe:
        """Return a function that dry-runs a test's body, with the settings that it is given."""
        try:
            child = self._child(target)
        except Undecidable as error:
            message = f"its body was not checked: {error}"
            return lambda _: Result(outcome=Outcome.UNKNOWN, source=DECLARED, message=message)
        prober = BodyProber(child, Cache(self._checker.settings.cache_folder), self._progress)
        # xdist's loadgroup adds a suffix, which the child does not.
        prober.select(
            nodeid if nodeid.endswith("]") else nodeid.rpartition("@")[0] or nodeid, marked
        )
        return functools.partial(prober.run_body, keeps_fixtures=False)

    def _child(self, target: Target) -> BodyChild:
        """Return the target's child once it has collected. Raise ``Undecidable`` if it cannot."""
        if target.device.kind == "cpu":
            raise Undecidable("there is no card to dry-run it for; name one with --fitcheck-target")
        if cause := self._checker.engines.why_no_virtual_gpu(target):
            raise Undecidable(f"the virtual GPU cannot start: {cause}")
        if cause := why_no_sandbox(self._invocation.allowed, "--fitcheck-allow"):
            raise Undecidable(cause)
        if target.label not in self._children:
            self._children[target.label] = BodyChild(self._invocation, target)
            self._config.add_cleanup(self._children[target.label].close)
        what, started = f"collecting on the virtual {target.label}", time.monotonic()
        try:
            self._children[target.label].collected(
                lambda: self._progress(what, time.monotonic() - started)
            )
        finally:
            self._progress(None, 0)
        return self._children[target.label]
