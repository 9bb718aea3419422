"""One dry run within a search, with all that the search needs to know of it."""

from __future__ import annotations

from dataclasses import dataclass

from ..._core.decision import Attempt, Strategy, need_fields
from ..._core.result import Outcome, Result
from ..._core.workload import Workload


@dataclass(frozen=True)
class SearchStep:
    """A workload that was dry-run, why it was tried, and the result."""

    workload: Workload
    strategy: Strategy
    result: Result
    tight: bool = False
    """It completed, but left less than the headroom free."""

    @property
    def passed(self) -> bool:
        """Return whether the dry run completed and left the headroom free."""
        return self.result.outcome is Outcome.OK and not self.tight

    @property
    def takes_tokens(self) -> bool:
        """Return whether ``seq_len`` can affect the workload."""
        model = self.result.model
        stated = self.workload.seq_len is not None and self.workload.inputs is not None
        return stated or model is None or model.modality in ("text", "multimodal")

    def as_attempt(self) -> Attempt:
        """Return the public record of this step, with the model's defaults filled in."""
        result = self.result
        return Attempt(
            workload=self.workload.replace(**result.defaults),
            result=str(result.outcome),
            strategy=str(self.strategy),
            source=result.source,
            engine=result.engine,
            message=result.message,
            tight=self.tight,
            takes_tokens=self.takes_tokens,
            nonfinite=result.nonfinite,
            **need_fields(result.memory),
        )


def make_step(
    workload: Workload, strategy: Strategy, result: Result, budget: int | None
) -> SearchStep:
    """Return the step for a dry run, marked tight if it completed but needs over ``budget``."""
    required = result.memory.required_bytes if result.memory else 0
    tight = result.outcome is Outcome.OK and budget is not None and required > budget
    return SearchStep(workload, strategy, result, tight)


def exact_need(result: Result) -> int | None:
    """Return the bytes that a dry run needs, or ``None`` if unknown or only a lower bound."""
    memory = result.memory
    return None if memory is None or memory.at_least else memory.required_bytes
