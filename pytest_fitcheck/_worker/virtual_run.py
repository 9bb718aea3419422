"""One pass through a marked step on a virtual card, by the same path as on a real one."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .._core.allocator.runtime import NCCL_NOTE
from .._core.device import VIRTUAL_GPU_VARIABLE, Device
from .._core.protocol import Pass
from .._core.recording import Recording
from .._core.workload import Workload, has_ranks
from .._ml import torch_compat as compat
from .._ml.models.flash import flash_attention_by
from .._ml.models.parallel.layer_map import mapped_cards
from .._ml.tracing.history import requested_bytes
from .._virtual import kernels, runtime, values
from .._virtual.recorder import Recorder, recording
from .dryrun.counters import Counters, OtherUsers
from .dryrun.real import run_with_counters
from .simulator.parallel.ranks import fake_group
from .virtual_context import VirtualBuildContext


def record(
    workload: Workload, device: Device, capacity: int | None, others: OtherUsers, how: Pass
) -> Recording:
    """Run a workload once on the virtual card that this process has."""
    kernels.install()
    cards, lifted = mapped_cards(workload), how.lift_limit_after is not None
    counters = Counters(torch.cuda, device, None if lifted else capacity, others, cards)
    folder = Path(os.environ[VIRTUAL_GPU_VARIABLE])
    recorder = Recorder(folder, how.generous, how.flipped, how.numbers, ends_loops=True)
    count = torch.cuda.device_count()
    requested_before = requested_bytes(count)
    notes: list[str] = []
    runtime.ignore_capacity(lifted)
    try:
        with (
            recording(recorder),
            flash_attention_by(_torchs_flash, notes.append),
            fake_group(workload),
        ):
            run = run_with_counters(
                workload, VirtualBuildContext(device), counters, _unknown_weights
            )
    finally:
        runtime.ignore_capacity(False)
    findings = recorder.findings()
    if findings.has_graphs and run.memory:  # the replay knows of no graph's pool
        need = (run.memory.peak_reserved_bytes or 0) + device.context_bytes
        run = dataclasses.replace(run, memory=dataclasses.replace(run.memory, required_bytes=need))
    notes += [NCCL_NOTE] if has_ranks(workload) else []
    notes = list(dict.fromkeys([*run.notes, *notes]))
    return dataclasses.replace(
        run,
        notes=tuple(notes),
        findings=findings,
        guessed_at=findings.assumed,
        requested_bytes=requested_bytes(count) - requested_before,
    )


def is_spent(device: Device) -> bool:
    """Return whether a dry run left something on the card that would change the next one."""
    try:
        torch.cuda.synchronize()
        cards = range(torch.cuda.device_count())
        return Counters(torch.cuda, device, None, cards=cards).clear() > 0
    except RuntimeError:  # an assert has broken the context
        return True


@contextlib.contextmanager
def _unknown_weights(model: nn.Module) -> Iterator[None]:
    """The test will have other weights, so nothing may be concluded from these."""
    for parameter in model.parameters():
        values.set_state(compat.local_part(parameter), runtime.UNKNOWN)
    yield


def _torchs_flash(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """torch ships FlashAttention-2's kernels, with the same allocations around them."""
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)
