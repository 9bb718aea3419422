"""The heal loop: from a request that does not work to the closest setting that does."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .._core.device import Target
from .._core.fields import FOUR_BIT, MIXED, QUANTIZED
from .._core.result import DECLARED, RECORDED, Outcome, Result
from .._core.search import divisors, largest_passing
from .._core.workload import Workload, arithmetic, changes, training
from .._hardware.support import sixteen_bit, without_bf16
from .permissions import Permissions, permissions_needed
from .search_step import SearchStep, exact_need, make_step

Probe = Callable[[Workload], Result]

_SHORTEST = 32  # tokens: a shorter sequence no longer resembles the one that was asked for
_MAX_REFUSED_BATCHES = 5
_STRATEGIES = {
    "batch_size": "smaller batch",
    "gradient_checkpointing": "checkpointing",
    "seq_len": "shorter sequence",
    "precision": "other precision",
    "compute_dtype": "other precision",
    "lora": "LoRA",
    "lora_targets": "LoRA targets",
    "attention": "other attention",
    "compile": "eager",
}


@dataclass(frozen=True)
class Limits:
    headroom: float = 0.1
    """The share of the capacity that a healed setting has to leave free."""
    max_attempts: int = 10

    def budget(self, capacity: int | None) -> int | None:
        return None if capacity is None else int(capacity * (1 - self.headroom))


class FallbackSearch:
    """Tries fallbacks for one request. No workload is probed twice."""

    def __init__(
        self,
        first: SearchStep,
        target: Target,
        probe: Probe,
        permissions: Permissions,
        limits: Limits,
    ) -> None:
        self.trials = [first]
        self._target = target
        self._probe = probe
        self._permissions = permissions
        self._limits = limits
        self._budget = limits.budget(target.capacity_bytes)

    def run(self) -> SearchStep | None:
        """The closest allowed setting whose dry run passed with the headroom free, if any."""
        healed = self._make_room()
        return self._make_finite(healed or self.trials[0]) or healed

    def _make_finite(self, start: SearchStep) -> SearchStep | None:
        """The first of bf16 and fp32 that gives finite values, if precision may change."""
        workload = _resolved(start)
        if not start.result.nonfinite or "precision" not in self._permissions.allowed(
            workload, start.result.model
        ):
            return None
        field = "compute_dtype" if workload.precision in QUANTIZED else "precision"
        wider = {
            "fp16": ["bf16-mixed" if workload.precision in MIXED else "bf16", "fp32"],
            "bf16": ["fp32"],
        }
        for precision in wider.get(arithmetic(workload) or "", ()):
            if not self._may_continue():
                break
            tried: SearchStep | None = self._try(
                start.workload.replace(**{field: precision}), "finite values"
            )
            if tried and (tried.tight or tried.result.outcome is Outcome.OOM):
                tried = self._shrink(tried)
            if tried and tried.passed and not tried.result.nonfinite:
                return tried
        return None

    def _passes(self, trial: SearchStep) -> bool:
        """A fallback may keep the request's own overflow, but not bring one with its precision."""
        recast = "precision" in permissions_needed(changes(self.trials[0].workload, trial.workload))
        return trial.passed and not (trial.result.nonfinite and recast)

    def _make_room(self) -> SearchStep | None:
        current = self._repair(self.trials[0])
        if current is not self.trials[0] and self._passes(current):
            return current
        if _ran(current) and self._wants_help(current):
            return self._shrink(current)
        return None

    def _wants_help(self, trial: SearchStep) -> bool:
        return trial is not self.trials[0] or trial.result.outcome is Outcome.OOM

    def _repair(self, current: SearchStep) -> SearchStep:
        """Apply the fixes that dry runs name, for as long as they are allowed."""
        while self._may_continue():
            fix, permissions = self._fix(current)
            if not fix or not permissions.issuperset(permissions_needed(fix)):
                break
            repaired = current.workload.replace(**fix)
            if any(trial.workload == repaired for trial in self.trials):
                break
            current = self._try(repaired, _STRATEGIES[next(iter(fix))])
        return current

    def _fix(self, trial: SearchStep) -> tuple[Mapping[str, Any], frozenset[str]]:
        """The change that a trial calls for, and the fields that may change for that cause."""
        result, workload = trial.result, _resolved(trial)
        if result.outcome is Outcome.UNSUPPORTED:
            return result.fix, self._permissions.allowed(workload, result.model)
        if result.outcome is Outcome.INVALID:
            return result.fix, self._permissions.named()
        device = self._target.device
        emulated = device.bf16 == "emulated" and device.kind != "cpu"
        if result.outcome is not Outcome.UNKNOWN and emulated and arithmetic(workload) == "bf16":
            return without_bf16(workload), self._permissions.named()
        return {}, frozenset()

    def _shrink(self, start: SearchStep) -> SearchStep | None:
        """Apply memory savings in order until the workload fits, then undo those not needed."""
        workload, last = start.workload, start
        taken: list[str] = []
        for fields in self._steps(start):
            name, before = next(iter(fields)), (workload, last, list(taken))
            if self._permissions.heal == "safe" and (
                self._weights_overflow(last) or name in self._permissions.unsafe()
            ):
                continue
            workload = workload.replace(**fields)
            if name != "precision":
                taken.append(name)
                if self._weights_overflow(last):
                    continue
            if not self._may_continue():
                break
            last = self._try(workload, _STRATEGIES[name])
            if "batch_size" in taken and before[1] is start:  # no smaller batch has run yet
                last = self._with_enough_rows(last, start)
                workload = last.workload
            if self._passes(last):
                for earlier in reversed(taken):
                    last = self._take_back(earlier, last, start, needed=earlier == name)
                return last
            if last.result.transient:  # a crash or a hang would cost as much again
                break
            if not _ran(last):
                workload, last, taken = before  # the model cannot take this step, but may the next
        return None

    def _with_enough_rows(self, trial: SearchStep, start: SearchStep) -> SearchStep:
        """Return the smallest batch that raises no error, since a step may need pairs of rows."""
        larger = [rows for rows in _batches(start)[:-1] if rows > trial.workload.batch_size]
        for rows in larger[:_MAX_REFUSED_BATCHES]:
            failed = trial.result.outcome in (Outcome.INVALID, Outcome.UNKNOWN)
            if not failed or trial.result.transient or not self._may_continue():
                break
            grown = trial.workload.replace(**with_batch(start.workload, rows))
            trial = self._try(grown, _STRATEGIES["batch_size"])
        return trial

    def _steps(self, start: SearchStep) -> list[dict[str, Any]]:
        """The allowed ways to use less memory, those that give up least first."""
        workload, model = _resolved(start), start.result.model
        if start.result.source in (DECLARED, RECORDED):  # no setting changes such a need
            return []
        steps: list[dict[str, Any]] = []
        if (smallest := _batches(start)[0]) < workload.batch_size:
            steps.append(with_batch(workload, smallest))
        can_checkpoint = model is not None and model.supports_checkpointing
        if training(workload) and can_checkpoint and not workload.gradient_checkpointing:
            steps.append({"gradient_checkpointing": True})
        if start.takes_tokens and (workload.seq_len or 0) >= 2 * _SHORTEST:
            steps.append({"seq_len": _lengths(workload)[0]})
        if workload.precision == "fp32" or workload.precision in MIXED:
            steps.append({"precision": sixteen_bit(self._target.device)})
        prequantized = model is not None and model.precision in QUANTIZED
        if (
            workload.precision not in FOUR_BIT
            and not prequantized
            and workload.parallel in (None, "ddp")
        ):
            adapters = {"lora": True} if training(workload) and not workload.lora else {}
            steps.append({"precision": "nf4", **adapters})
        allowed = self._permissions.allowed(workload, model)
        return [fields for fields in steps if allowed.issuperset(permissions_needed(fields))]

    def _take_back(
        self, name: str, best: SearchStep, start: SearchStep, *, needed: bool
    ) -> SearchStep:
        """The passing trial with field ``name`` closest to its value in ``start``."""
        original, base = _resolved(start), best.workload
        strategy = _STRATEGIES[name] if needed else f"take back {name.removeprefix('gradient_')}"
        if name == "gradient_checkpointing":
            if needed or not self._may_continue():
                return best
            trial = self._try(base.replace(gradient_checkpointing=False), strategy)
            return trial if self._passes(trial) else best

        def at(value: int) -> Workload:
            if name == "batch_size":
                return base.replace(**with_batch(original, value))
            whole = value == original.seq_len
            return base.replace(seq_len=start.workload.seq_len if whole else value)

        def measure(value: int) -> tuple[bool, int | None]:
            trial = self._try(at(value), strategy)
            return self._passes(trial), exact_need(trial.result)

        batches = [rows for rows in _batches(start) if rows >= base.batch_size]
        values = batches if name == "batch_size" else _lengths(original)
        tried = {value: self._known(at(value)) for value in (values[0], values[-1])}
        needs = {v: need for v, a in tried.items() if a and (need := exact_need(a.result))}
        if not needed and self._may_continue() and measure(values[-1])[0]:
            return self._try(at(values[-1]), strategy)
        value = largest_passing(
            values[1:-1], measure, budget=self._budget, needs=needs, may_continue=self._may_continue
        )
        return self._try(at(value or values[0]), strategy)

    def _known(self, workload: Workload) -> SearchStep | None:
        return next((a for a in self.trials if not changes(a.workload, workload)), None)

    def _try(self, workload: Workload, strategy: str) -> SearchStep:
        trial = self._known(workload)
        if trial is None:
            trial = make_step(workload, strategy, self._probe(workload), self._budget)
            self.trials.append(trial)
        return trial

    def _may_continue(self) -> bool:
        return len(self.trials) < self._limits.max_attempts

    def _weights_overflow(self, trial: SearchStep) -> bool:
        memory = trial.result.memory
        return bool(memory and self._budget is not None and memory.resident_bytes > self._budget)


def with_batch(workload: Workload, batch_size: int) -> dict[str, int]:
    """The fields for a smaller batch, with as many more accumulation steps."""
    effective = workload.batch_size * workload.grad_accum
    return {"batch_size": batch_size, "grad_accum": effective // batch_size}


def _batches(trial: SearchStep) -> list[int]:
    """The batch size and its divisors, ascending. Batch norm cannot train on a single row."""
    model, sizes = trial.result.model, divisors(trial.workload.batch_size)
    norms = model and model.has_batch_norm and training(trial.workload)
    return sizes[1:] if norms and len(sizes) > 1 else sizes


def _lengths(workload: Workload) -> list[int]:
    """The sequence length and its halvings, ascending."""
    lengths = [workload.seq_len or _SHORTEST]
    while lengths[-1] >= 2 * _SHORTEST:
        lengths.append(lengths[-1] // 2)
    return lengths[::-1]


def _ran(trial: SearchStep) -> bool:
    return trial.result.outcome in (Outcome.OK, Outcome.OOM)


def _resolved(trial: SearchStep) -> Workload:
    return trial.workload.replace(**trial.result.defaults)
