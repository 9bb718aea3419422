"""Deciding for a test that is marked ``body=True``, in the process that will run it."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, cast

import msgspec
import pytest

from ..._control.checker import Checker
from ..._control.decide.permissions import Permissions
from ..._control.prober import Progress
from ..._core.body_protocol import Judge
from ..._core.decision import Decision
from ..._core.device import Target
from ..._core.errors import Undecidable
from ..._core.fields import HEALABLE
from ..._core.records import DecisionRecord
from ..._core.result import DECLARED, Outcome, Result
from ..._core.workload import Workload, changes
from .settings import Settings

if TYPE_CHECKING:
    from ..._control.launch.body_child import BodyChild


class MarkedBodies:
    """Keeps a child for each target, from the first marked test that needs it to the run's end."""

    def __init__(
        self, config: pytest.Config, settings: Settings, checker: Checker, progress: Progress
    ) -> None:
        self._settings = settings
        self._config, self._checker, self._progress = config, checker, progress
        self._children: dict[str, BodyChild] = {}
        self._environ = dict(os.environ)

    def decide(
        self,
        nodeid: str,
        marked: Workload,
        workload: Workload,
        target: Target,
        recorded: int | None,
    ) -> Decision:
        """Return the verdict on a test's body. ``workload`` is ``marked``, with earlier healing."""
        cause = self._why_not(target)
        if cause is None:
            started = time.monotonic()

            def tick() -> None:
                self._progress(f"dry run of {nodeid} on {target.label}", time.monotonic() - started)

            # xdist's loadgroup adds a suffix, which the child does not.
            name = nodeid if nodeid.endswith("]") else nodeid.rpartition("@")[0] or nodeid
            try:
                request = Judge(name, changes(marked, workload), runs_next=True)
                record = cast("DecisionRecord", self._child(target).judge(request, tick).record)
                return _decision_from(record, workload)
            except Undecidable as error:
                cause = str(error)
            finally:
                self._progress(None, 0)
        message = f"its body was not checked: {cause}"
        unknown = Result(outcome=Outcome.UNKNOWN, source=DECLARED, message=message)
        return self._checker.decide(
            workload, target, Permissions(False), recorded=recorded, body=lambda _: unknown
        )

    def _why_not(self, target: Target) -> str | None:
        if target.device.kind == "cpu":
            return "there is no card to dry-run it for; name one with --fitcheck-target"
        if cause := self._checker.engines.why_no_virtual_gpu(target):
            return f"the virtual GPU cannot start: {cause}"
        from ..._control.launch.launcher import why_no_sandbox

        return why_no_sandbox(self._settings.allowed, "--fitcheck-allow")

    def _child(self, target: Target) -> BodyChild:
        from ..._control.launch.body_child import BodyChild

        if target.label not in self._children:
            child = BodyChild(self._config, target, self._settings, self._environ)
            self._children[target.label] = child
            self._config.add_cleanup(child.close)
        return self._children[target.label]


def _decision_from(record: DecisionRecord, workload: Workload) -> Decision:
    """Return the decision that the child described. Its functions and configs did not travel."""

    def settled(fields: Mapping[str, object]) -> Workload:
        return workload.replace(**{name: fields[name] for name in HEALABLE})

    attempts = [{**each, "workload": settled(each["workload"])} for each in record["attempts"]]
    workloads = {
        "requested": settled(record["requested"]),
        "effective": settled(record["effective"]),
    }
    return msgspec.convert({**record, **workloads, "attempts": attempts}, Decision)
