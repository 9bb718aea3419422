"""One dry run from start to end, the same for every engine."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import nn

from ..._core.allocator.trace import WEIGHTS
from ..._core.recording import Ending, Recording
from ..._core.result import DEVICE, Memory
from ..._core.workload import Workload, has_ranks
from ..._ml import torch_compat as compat
from ..._ml.models.build import Builder
from ..._ml.models.compiling import inductor_options
from ..._ml.models.context import BuildContext, Routing
from ..._ml.models.parallel.tensors import step_context
from ..._ml.steps import steps
from ..._ml.steps.inputs import InputSpec, make_batch
from ..._ml.tracing.guesses import VALUE_ERRORS
from ..._ml.tracing.history import History
from ..._ml.tracing.tracker import Tracker
from .capture import CompileCapture
from .diagnosis import Diagnosis

Observer = Callable[[nn.Module], contextlib.AbstractContextManager[object]]
"""Gives a context that is entered around the steps of the loaded model."""


class DryRun:
    """Builds a workload's model in a ``BuildContext``, runs its steps, and makes the recording."""

    def __init__(self, workload: Workload, context: BuildContext) -> None:
        self.context = context
        if context.routing is Routing.REAL:  # random weights say nothing about a trained router
            context.routing = Routing.BALANCED
        self.builder = Builder(workload, context, dry_run=True)

    def run(
        self,
        before_last: Callable[[], None],
        generator: steps.Generate = steps.generate,
        *,
        observer: Observer = contextlib.nullcontext,
        histories: Sequence[History] = (),
    ) -> None:
        """Load the model and run its steps, calling ``before_last`` just before the last one."""
        context, tracker = self.context, self.context.tracker
        pretrained = (
            self.builder.workload.probe_weights == "pretrained" and context.engine == DEVICE
        )
        torch.manual_seed(0)
        capture = None
        if self.builder.workload.compile:
            capture = CompileCapture(context.engine, inductor_options(self.builder.workload))
        with collector_off(), contextlib.ExitStack() as stack:
            if has_ranks(self.builder.workload):
                for observing in filter(None, (tracker, *histories)):
                    stack.enter_context(observing.attribution.naming_transfers())
            if tracker:
                self._track(tracker, stack)
            with contextlib.nullcontext() if capture else torch.compiler.set_stance("force_eager"):
                model = self.builder.build(pretrained=pretrained)
            workload, profile = self.builder.workload, self.builder.profile
            assert profile is not None
            gc.collect(0)
            if tracker:
                tracker.label_live(WEIGHTS)
                stack.enter_context(tracker.attribution.running(model, modules=not capture))
            for history in histories:
                stack.enter_context(history.running(model, modules=not capture))
            spec, notes = InputSpec(model), self.builder.notes
            batch = context.receive(lambda: make_batch(workload, spec, context.device, notes))
            stack.enter_context(observer(model))
            stack.enter_context(step_context(workload))
            with capture.capturing() if capture else torch.compiler.set_stance("force_eager"):
                notes += steps.run_steps(
                    model, workload, batch, before_last=before_last, generator=generator
                )
            stack.close()
            if tracker:
                tracker.finish()
        if capture:
            self.builder.notes += capture.check(batch, workload, profile.max_seq_len)
        if profile.modality == "multimodal" and not workload.inputs and "pixel_values" not in batch:
            self.builder.notes.append(
                "the model ran on text alone; inputs= can add its other inputs"
            )

    def _track(self, tracker: Tracker, stack: contextlib.ExitStack) -> None:
        workload = self.builder.workload
        tracker.defers_to_subclasses = has_ranks(workload) or bool(workload.compile)
        if workload.compile:
            compat.never_compiled(tracker)
        if has_ranks(workload):
            stack.enter_context(tracker.following_resizes())
        stack.enter_context(tracker)

    def recording(
        self,
        ending: Ending,
        *,
        message: str = "",
        memory: Memory | None = None,
        notes: Iterable[str] = (),
        fix: Mapping[str, object] | None = None,
        transient: bool = False,
    ) -> Recording:
        """Return a recording with these fields, and with what building the model found out."""
        return Recording(
            ending=ending,
            engine=self.context.engine,
            defaults=self.builder.defaults,
            model=self.builder.profile,
            fused_by=self.builder.fused_by,
            could_use_sdpa=self.builder.could_use_sdpa,
            notes=tuple(dict.fromkeys([*self.builder.notes, *notes])),
            message=message,
            memory=memory,
            fix=fix or {},
            transient=transient,
        )

    def failure(self, error: BaseException) -> Recording:
        """Return the recording of a run that raised an error other than running out of memory."""
        recording = Diagnosis(self.builder, self.context, self.recording).of(error)
        return dataclasses.replace(recording, refuses_values=isinstance(error, VALUE_ERRORS))


@contextlib.contextmanager
def collector_off() -> Iterator[None]:
    """Disable automatic garbage collection, so that peaks are the same in every run.

    Tensors in reference cycles are then freed only by the explicit collections between steps.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
