"""Dry-run a workload on a device that need not exist: trace it, then replay the allocations."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..._core.allocator.replay import replay
from ..._core.allocator.runtime import NCCL_NOTE
from ..._core.allocator.trace import Trace, rescaled
from ..._core.device import Device
from ..._core.errors import LARGEST_SIZE, Undecidable
from ..._core.hardware.support import default_compute_dtype
from ..._core.protocol import Request
from ..._core.recording import Ending, Recording
from ..._core.result import META, SIMULATED, Memory
from ..._core.search import largest_passing
from ..._core.workload import Workload, has_ranks
from ..._ml.models.context import Routing
from ..._ml.tracing.releases import installed_runtime
from ..dryrun.dry_run import DryRun, collector_off
from . import generation
from .autocast import device_autocast
from .context import SimulatedBuildContext
from .kernels import device_kernels
from .layers.expansion import NotRepeating
from .layers.short_model import LayerTracer, ShortBuildContext, may_shorten
from .other_code import reporting_other_code
from .parallel.cards import CardsBuildContext, CardsTracer
from .parallel.ranks import fake_cluster
from .patches import device_patches
from .presence import cuda_present
from .tracer import Choice, Deferred, Tracer

_TRACED_BATCH = 101  # a prime, so that sizes which grow with the batch are told by their factor
_KEPT_EVENTS = 2_000_000
_SIZE_OVERFLOW = re.compile(
    r"(size|[Ss]tride) calculation overflowed|numel: integer .* overflow"
    r"|argument 'size' .*Overflow when unpacking"
)


@dataclass(frozen=True)
class _Traced:
    """One run of a workload under a ``Tracer``."""

    recording: Recording
    """It has no memory yet, which comes from replaying the trace."""
    trace: Trace
    guesses: dict[str, int]
    choices: dict[Choice, object]
    cut_short: bool = False
    """It ends in a tensor that is too large for torch to describe."""


# By identity, device kind, guess, ``defers`` and ``skewed``: a run for each set of kernel choices.
_traces: dict[tuple[str, str, bool, bool, bool], list[_Traced]] = {}


@collector_off()  # it would walk the traces again and again
def record(workload: Workload, device: Device, request: Request, identity: str) -> Recording:
    """Trace a workload once, and replay its allocations for the request's capacity.

    Calls with one ``identity`` share a trace among the cards that would run the same kernels.
    """
    run = _shared_trace(workload, device, request, identity)
    runtime, capacity = installed_runtime(device), request.subject.capacity
    recording = dataclasses.replace(run.recording, guessed_at=tuple(run.guesses))
    if run.guesses:
        certain = Trace(run.trace.events[: min(run.guesses.values())], cards=run.trace.cards)
        need = replay(certain, runtime, capacity, META).required_bytes
        recording = dataclasses.replace(recording, certain_bytes=need)
    if recording.ending is not Ending.COMPLETED:
        return recording
    memory = replay(run.trace, runtime, capacity, META)
    if run.cut_short:
        memory = Memory(source=SIMULATED, engine=META, required_bytes=LARGEST_SIZE, at_least=True)
    notes = [*recording.notes, *runtime.notes]
    if has_ranks(workload) and device.kind != "cpu":
        notes.append(NCCL_NOTE)
    return dataclasses.replace(recording, memory=memory, notes=tuple(notes))


@collector_off()
def predict_batch(workload: Workload, device: Device, capacity: int, budget: int) -> Recording:
    """Estimate the largest batch, up to the workload's, that needs at most ``budget`` bytes.

    One trace is rescaled for every size. The answer is in the recording's ``defaults``.
    """
    run = _trace(workload.replace(batch_size=_TRACED_BATCH), device, generous=True)
    if run.recording.ending is not Ending.COMPLETED:
        return run.recording
    runtime = installed_runtime(device)

    def measure(size: int) -> tuple[bool, int]:
        need = replay(
            rescaled(run.trace, _TRACED_BATCH, size), runtime, capacity, META
        ).required_bytes
        return need <= budget, need

    found = largest_passing(range(1, workload.batch_size + 1), measure, budget=budget)
    return dataclasses.replace(run.recording, defaults={"batch_size": found or 1})


def profile(workload: Workload, device: Device) -> Recording:
    """Build the model without running it, and return a recording that describes it."""
    tracer = Tracer(device)
    run = DryRun(workload, SimulatedBuildContext(tracer))
    try:
        with simulating(tracer), tracer:
            if workload.lora:
                run.builder.build(pretrained=False)
            else:
                run.builder.survey()
    except BaseException as error:
        return run.failure(error)
    return run.recording(Ending.COMPLETED)


@contextlib.contextmanager
def simulating(tracer: Tracer, *, compiles: bool = False) -> Iterator[None]:
    """Patch torch so that meta tensors behave as those of the tracer's device.

    dynamo would trace into replaced functions, so fewer are replaced if the run ``compiles``.
    """
    with (
        device_kernels(tracer),
        device_autocast(tracer),
        device_patches(tracer, compiles=compiles),
        contextlib.nullcontext() if compiles else reporting_other_code(tracer),
        contextlib.nullcontext() if compiles else cuda_present(tracer.cuda_rules),
    ):
        yield


def _shared_trace(workload: Workload, device: Device, request: Request, identity: str) -> _Traced:
    """Return the workload's run, from an earlier request if the device chooses the same kernels."""
    generous, defers, skewed = request.how.generous, request.defers, request.skewed
    key = identity, device.kind, generous, defers, skewed
    for run in _traces.get(key, []):
        if all(rule(device, *facts) == answer for (rule, facts), answer in run.choices.items()):
            return run
    run = _trace(workload, device, generous=generous, defers=defers, skewed=skewed)
    if sum(len(known.trace.events) for runs in _traces.values() for known in runs) > _KEPT_EVENTS:
        _traces.clear()
    _traces.setdefault(key, []).append(run)
    return run


def _trace(
    workload: Workload,
    device: Device,
    *,
    generous: bool,
    defers: bool = False,
    skewed: bool = False,
) -> _Traced:
    """Return one run of the workload, from a few of its layers if those give the whole trace."""
    if may_shorten(workload):
        short = LayerTracer(device, generous=generous, defers=defers)
        traced = _run(workload, ShortBuildContext(short))
        if not short.extra or traced.recording.ending is Ending.DEFERRED:
            return traced
        if traced.recording.ending is Ending.COMPLETED and not traced.cut_short:
            with contextlib.suppress(NotRepeating):
                return dataclasses.replace(traced, trace=short.whole_trace(), guesses=short.guesses)
    if workload.parallel == "device_map":
        return _run(
            workload, CardsBuildContext(CardsTracer(device, generous=generous, defers=defers))
        )
    context = SimulatedBuildContext(Tracer(device, generous=generous, defers=defers))
    context.routing = Routing.SKEWED if skewed else Routing.BALANCED
    return _run(workload, context)


def _run(workload: Workload, context: SimulatedBuildContext) -> _Traced:
    """Run the workload once under the context's tracer. An error becomes the run's recording."""
    tracer, run = context.tracker, DryRun(workload, context)
    cut_short = False
    try:
        with simulating(tracer, compiles=bool(workload.compile)), fake_cluster(workload, tracer):
            if workload.overlap and workload.compile:
                tracer.note_difference("inductor reorders a compiled graph's collectives")
            if workload.compile and workload.parallel == "device_map":
                tracer.note_difference("compiled layers move their inputs between cards")
                raise Undecidable("meta cannot compile a model that is spread over cards")
            run.run(tracer.mark_last_step, functools.partial(generation.generate, tracer))
        recording = run.recording(Ending.COMPLETED, notes=tracer.notes)
    except Deferred as error:
        recording = run.recording(Ending.DEFERRED, message=str(error))
    except BaseException as error:
        cut_short = bool(_SIZE_OVERFLOW.search(str(error)))
        if cut_short:
            tracer.allocate(LARGEST_SIZE)
            recording = run.recording(Ending.COMPLETED)
        else:
            recording = run.failure(error)
    if "compute_dtype" in recording.defaults:
        tracer.choose(default_compute_dtype)
    return _Traced(recording, tracer.finish(), tracer.guesses, tracer.choices, cut_short)
