"""Results that take no dry run: a need that is declared or recorded, and a refusal."""

from __future__ import annotations

from .device import Target
from .errors import FitcheckError, Unsupported
from .result import DECLARED, RECORDED, Memory, Outcome, Result
from .workload import Workload


def declared_result(workload: Workload, target: Target, recorded: int | None) -> Result:
    need, source, capacity = workload.memory, DECLARED, target.capacity_bytes
    if need is None and workload.model is None and recorded is not None:
        need, source = recorded + target.device.context_bytes, RECORDED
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


def refusal(error: FitcheckError) -> Result:
    """The result for a workload that was turned down without a dry run."""
    outcome = Outcome.UNSUPPORTED if isinstance(error, Unsupported) else Outcome.INVALID
    return Result(outcome=outcome, source=DECLARED, message=str(error), fix=error.fix)
