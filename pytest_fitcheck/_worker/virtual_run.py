"""Dry runs on a virtual card: the device's own path, with a second guess and a larger card."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._core.allocator.runtime import NCCL_NOTE
from .._core.device import VIRTUAL_GPU_VARIABLE, Device
from .._core.findings import CONTEXT_NOTE, Findings, listed, read_findings
from .._core.result import Outcome, Result
from .._core.workload import Workload, has_ranks
from .._ml import torch_compat as compat
from .._ml.models.flash import flash_attention_by
from .._ml.models.parallel.layer_map import mapped_cards
from .._ml.tracing.guesses import VALUE_ERRORS, assumption_note, undecided
from .._virtual import kernels, runtime, values
from .dryrun.counters import Counters, OtherUsers
from .dryrun.real import run_with_counters
from .simulator.parallel.ranks import fake_group
from .virtual_context import VirtualBuildContext

_MOST_TOKENS_RUN_AGAIN = 32


@dataclass(frozen=True)
class _Run:
    """One pass with one set of guesses, made by ``_run``."""

    result: Result
    findings: Findings
    ruled_out: bool
    """The program refused the guesses, so no real values resemble them."""

    @property
    def need(self) -> tuple[bool, int]:
        memory = self.result.memory
        return self.result.outcome is Outcome.OOM, memory.required_bytes if memory else 0


def simulate(
    workload: Workload, device: Device, capacity: int | None, others: OtherUsers
) -> Result:
    """Return what a workload needs on the virtual card that this process has."""
    kernels.install()
    runs = [_run_to_the_end(workload, device, capacity, others, generous=True)]
    if runs[0].findings.assumed:
        runs.append(_run_to_the_end(workload, device, capacity, others, generous=False))
    places = listed(tuple(dict.fromkeys(p for run in runs for p in run.findings.assumed)))
    costlier = max(runs, key=lambda run: run.need)
    result = costlier.result
    if result.memory is None:
        alike = all(run.result == result for run in runs)  # else a guess may be to blame
        return result if alike else dataclasses.replace(result, outcome=Outcome.UNKNOWN)
    notes = [
        *result.notes,
        *costlier.findings.notes(),
        *([NCCL_NOTE] if has_ranks(workload) else []),
    ]
    notes.append(CONTEXT_NOTE)
    notes += [assumption_note(places)] if places else []
    result = dataclasses.replace(result, notes=tuple(notes))
    overflows = [run.result.outcome is Outcome.OOM or run.ruled_out for run in runs]
    if result.outcome is Outcome.OOM and not all(overflows):
        return undecided(result, places)
    return result


def is_spent(device: Device) -> bool:
    """Return whether a dry run left something on the card that would change the next one."""
    try:
        torch.cuda.synchronize()
        cards = range(torch.cuda.device_count())
        return Counters(torch.cuda, device, None, cards=cards).clear() > 0
    except RuntimeError:  # an assert has broken the context
        return True


def _run_to_the_end(
    workload: Workload, device: Device, capacity: int | None, others: OtherUsers, *, generous: bool
) -> _Run:
    """Run, and after an overflow run again on a card that refuses nothing, to learn the need."""
    cards = mapped_cards(workload)
    capped = _run(
        workload, Counters(torch.cuda, device, capacity, others, cards), generous=generous
    )
    if capped.result.outcome is not Outcome.OOM or capped.result.memory is None:
        return capped
    if workload.mode == "generate" and workload.new_tokens > _MOST_TOKENS_RUN_AGAIN:
        return capped  # every token takes time here, so ``Engines`` gets the need from meta
    runtime.ignore_capacity(True)
    try:
        whole = _run(workload, Counters(torch.cuda, device, None, cards=cards), generous=generous)
    finally:
        runtime.ignore_capacity(False)
    if whole.result.memory is None:
        return capped
    need = max(whole.result.memory.required_bytes, capped.result.memory.required_bytes)
    memory = dataclasses.replace(whole.result.memory, required_bytes=need)
    result = dataclasses.replace(whole.result, outcome=Outcome.OOM, memory=memory)
    return dataclasses.replace(whole, result=result)


def _run(workload: Workload, counters: Counters, *, generous: bool) -> _Run:
    folder = Path(os.environ[VIRTUAL_GPU_VARIABLE])
    start = (folder / "findings").stat().st_size
    runtime.forget_findings()
    values.guesses.generous, values.guesses.ends_loops = generous, True
    values.guesses.reads.clear()
    notes: list[str] = []
    objections: list[bool] = []

    @contextlib.contextmanager
    def with_unknown_weights(model: nn.Module) -> Iterator[None]:
        """The test will have other weights, so nothing may be concluded from these."""
        for parameter in model.parameters():
            values.set_state(compat.local_part(parameter), runtime.UNKNOWN)
        try:
            yield
        except VALUE_ERRORS:
            objections.append(True)
            raise

    with flash_attention_by(_torchs_flash, notes.append), fake_group(workload):
        context = VirtualBuildContext(counters.device)
        result = run_with_counters(workload, context, counters, with_unknown_weights)
    findings = read_findings(folder, start)
    if findings.lacking and result.outcome is not Outcome.OK:
        message = f"the virtual GPU lacks {listed(findings.lacking)}"
        result = dataclasses.replace(result, outcome=Outcome.UNKNOWN, message=message, memory=None)
    result = dataclasses.replace(result, notes=tuple(dict.fromkeys([*result.notes, *notes])))
    return _Run(result, findings, bool(objections))


def _torchs_flash(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """torch ships FlashAttention-2's kernels, with the same allocations around them."""
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)
