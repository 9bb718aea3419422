"""Results that take no dry run: a need that is declared or recorded, and a refusal."""

from __future__ import annotations

import dataclasses

from ..._core.device import Target
from ..._core.errors import FitcheckError, Unsupported
from ..._core.result import DECLARED, RECORDED, Memory, Outcome, Result
from ..._core.workload import Workload


def declared_result(workload: Workload, target: Target, recorded: int | None) -> Result:
    """Judge a workload by its ``memory`` field, or by the ``recorded`` need if it has no model."""
    need, source, capacity = workload.memory, DECLARED, target.capacity_bytes
    if need is None and workload.model is None and recorded is not None:
        need, source = recorded, RECORDED
    if need is None:
        if workload.device == "any" and not workload.exclusive:
            message = (
                "the mark gives no model, memory or device, and no peak is recorded for this device"
            )
            return Result(outcome=Outcome.UNKNOWN, source=source, message=message)
        return Result(outcome=Outcome.OK, source=source, message="the device is present")
    if capacity is None:
        message = "the device's capacity cannot be read"
        return Result(outcome=Outcome.UNKNOWN, source=source, message=message)
    memory = Memory(source=source, required_bytes=need)
    return Result(
        outcome=Outcome.OK if need <= capacity else Outcome.OOM, source=source, memory=memory
    )


def with_stated_need(
    result: Result, workload: Workload, target: Target, recorded: int | None
) -> Result:
    """Return a dry run's result, with the declared or the recorded need if that is larger."""
    need, source = max((workload.memory or 0, DECLARED), (recorded or 0, RECORDED))
    if result.memory is None or need <= result.memory.required_bytes:
        return result
    memory = dataclasses.replace(
        result.memory, source=source, engine=None, required_bytes=need, at_least=False
    )
    if result.outcome is Outcome.OOM:  # the dry run's own overflow can still be healed
        return dataclasses.replace(result, memory=memory)
    if result.outcome is not Outcome.OK:
        return result
    fits = target.capacity_bytes is None or need <= target.capacity_bytes
    return dataclasses.replace(
        result,
        outcome=Outcome.OK if fits else Outcome.OOM,
        memory=memory if source == RECORDED else Memory(source=source, required_bytes=need),
        source=source,
        engine=None,
    )


def refused_result(error: FitcheckError) -> Result:
    """Return the result for a workload that was rejected before any dry run."""
    outcome = Outcome.UNSUPPORTED if isinstance(error, Unsupported) else Outcome.INVALID
    return Result(outcome=outcome, source=DECLARED, message=str(error), fix=error.fix)
