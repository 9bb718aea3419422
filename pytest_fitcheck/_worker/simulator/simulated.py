"""Dry-run a workload on a device that need not exist: trace it, then replay the allocations."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ..._core.allocator.replay import replay
from ..._core.allocator.runtime import NCCL_NOTE, Runtime
from ..._core.allocator.trace import Trace, rescaled
from ..._core.device import Device
from ..._core.errors import LARGEST_SIZE, Undecidable
from ..._core.hardware.support import default_compute_dtype
from ..._core.result import META, SIMULATED, Memory, Outcome, Result
from ..._core.search import largest_passing
from ..._core.workload import Workload, has_ranks
from ..._ml.models.context import Routing
from ..._ml.tracing.guesses import VALUE_ERRORS, assumption_note, undecided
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

    result: Result
    """The result without its memory, which comes from replaying the trace."""
    trace: Trace
    guesses: dict[str, int]
    choices: dict[Choice, object]
    ruled_out: bool = False
    """The step raised an error which says that the guessed values cannot occur."""
    cut_short: bool = False
    """It ends in a tensor that is too large for torch to describe."""


# By identity, device kind, ``defers`` and ``skewed``: the runs for each set of kernel choices.
_traces: dict[tuple[str, str, bool, bool], list[list[_Traced]]] = {}


@collector_off()  # it would walk the traces again and again
def simulate(
    workload: Workload,
    device: Device,
    capacity: int | None,
    identity: str,
    *,
    defers: bool = False,
    skewed: bool = False,
) -> Result:
    """Return the outcome and memory of a workload on a device with ``capacity`` bytes.

    Calls with one ``identity`` share a trace among the cards that would run the same kernels. With
    ``defers``, code that a card runs differently ends the trace with a ``deferred`` result, for the
    virtual GPU to take over. ``skewed`` sends all tokens to one rank's experts.
    """
    runs = _traces_for(workload, device, identity, defers, skewed)
    if deferred := [run.result for run in runs if run.result.deferred]:
        return deferred[0]
    completed = [run for run in runs if run.result.outcome is Outcome.OK]
    if not completed:
        if all(run.result == runs[0].result for run in runs):
            return runs[0].result
        # The runs failed differently, so a guessed value may be the cause.
        return dataclasses.replace(runs[0].result, outcome=Outcome.UNKNOWN)
    runtime = installed_runtime(device)
    memories = [replay(run.trace, runtime, capacity, META) for run in completed]
    memory = max(memories, key=lambda candidate: candidate.required_bytes)
    if any(run.cut_short for run in completed):
        memory = Memory(source=SIMULATED, engine=META, required_bytes=LARGEST_SIZE, at_least=True)
    places = ", ".join(list(dict.fromkeys(place for run in runs for place in run.guesses))[:3])
    notes = [*completed[0].result.notes, *runtime.notes]
    if has_ranks(workload) and device.kind != "cpu":
        notes.append(NCCL_NOTE)
    if places:
        notes.append(assumption_note(places))
    result = dataclasses.replace(completed[0].result, memory=memory, notes=tuple(notes))
    if capacity is None or memory.required_bytes <= capacity:
        return result
    if _overflows_anyway(runs, memories, runtime, capacity):
        return dataclasses.replace(result, outcome=Outcome.OOM)
    return undecided(result, places)


@collector_off()
def predict_batch(workload: Workload, device: Device, capacity: int, budget: int) -> Result:
    """Estimate the largest batch, up to the workload's, that needs at most ``budget`` bytes.

    One trace is rescaled for every size. The answer is in the result's ``defaults``.
    """
    run = _trace(workload.replace(batch_size=_TRACED_BATCH), device, generous=True)
    if run.result.outcome is not Outcome.OK:
        return run.result
    runtime = installed_runtime(device)

    def measure(size: int) -> tuple[bool, int]:
        need = replay(
            rescaled(run.trace, _TRACED_BATCH, size), runtime, capacity, META
        ).required_bytes
        return need <= budget, need

    found = largest_passing(range(1, workload.batch_size + 1), measure, budget=budget)
    return dataclasses.replace(run.result, defaults={"batch_size": found or 1})


def profile(workload: Workload, device: Device) -> Result:
    """Build the model without running it, and return a result that describes it."""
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
    return run.result(Outcome.OK)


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


def _overflows_anyway(
    runs: list[_Traced], memories: list[Memory], runtime: Runtime, capacity: int
) -> bool:
    """Return whether the overflow came before any guess, or with every set of guesses.

    Only then is it evidence that the workload does not fit.
    """
    unexplored = any(run.result.outcome is not Outcome.OK and not run.ruled_out for run in runs)
    if not unexplored and all(memory.required_bytes > capacity for memory in memories):
        return True
    whole = runs[0].trace
    certain = Trace(whole.events[: min(runs[0].guesses.values())], cards=whole.cards)
    return replay(certain, runtime, capacity, META).required_bytes > capacity


def _traces_for(
    workload: Workload, device: Device, identity: str, defers: bool, skewed: bool
) -> list[_Traced]:
    """Return the workload's runs, from the cache if the device chooses the same kernels.

    A run that guessed a tensor value is followed by one with the opposite guesses.
    """
    key = identity, device.kind, defers, skewed
    for runs in _traces.get(key, []):
        choices = [choice for run in runs for choice in run.choices.items()]
        if all(rule(device, *facts) == answer for (rule, facts), answer in choices):
            return runs
    runs = [_trace(workload, device, generous=True, defers=defers, skewed=skewed)]
    if runs[0].guesses and not runs[0].result.deferred:
        runs.append(_trace(workload, device, generous=False, defers=defers, skewed=skewed))
    kept = sum(len(run.trace.events) for known in _traces.values() for rs in known for run in rs)
    if kept > _KEPT_EVENTS:
        _traces.clear()
    _traces.setdefault(key, []).append(runs)
    return runs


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
        if not short.extra or traced.result.deferred:
            return traced
        if traced.result.outcome is Outcome.OK and not traced.cut_short:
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
    """Run the workload once under the context's tracer. An error becomes the run's result."""
    tracer, run = context.tracker, DryRun(workload, context)
    ruled_out = cut_short = False
    try:
        with simulating(tracer, compiles=bool(workload.compile)), fake_cluster(workload, tracer):
            if workload.overlap and workload.compile:
                tracer.note_difference("inductor reorders a compiled graph's collectives")
            if workload.compile and workload.parallel == "device_map":
                tracer.note_difference("compiled layers move their inputs between cards")
                raise Undecidable("meta cannot compile a model that is spread over cards")
            run.run(tracer.mark_last_step, functools.partial(generation.generate, tracer))
        result = run.result(Outcome.OK, notes=tracer.notes)
    except Deferred as error:
        result = run.result(Outcome.UNKNOWN, message=str(error), deferred=True)
    except BaseException as error:
        cut_short = bool(_SIZE_OVERFLOW.search(str(error)))
        if cut_short:
            tracer.allocate(LARGEST_SIZE)
            result = run.result(Outcome.OK)
        else:
            result = run.failure(error)
        ruled_out = isinstance(error, VALUE_ERRORS)
    if "compute_dtype" in result.defaults:
        tracer.choose(default_compute_dtype)
    return _Traced(result, tracer.finish(), tracer.guesses, tracer.choices, ruled_out, cut_short)
