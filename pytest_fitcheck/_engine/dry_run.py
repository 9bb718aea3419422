"""One dry run from start to end, the same on every site, and what its failures mean."""

from __future__ import annotations

import contextlib
import gc
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._core.error_kinds import ErrorKind, causes, classify_error
from .._core.errors import InvalidInput, Undecidable, Unsupported, one_line
from .._core.fields import QUANTIZED
from .._core.project import is_project_file
from .._core.result import MEASURED, SIMULATED, Outcome, Result
from .._core.support import sixteen_bit
from .._core.trace import WEIGHTS
from .._core.workload import Workload
from . import private, steps
from .build import Builder
from .capture import Capture
from .config import hub_trouble
from .inputs import InputSpec, make_batch
from .model_profile import declared_positions
from .parallel import step_context
from .site import Site
from .tracker import Tracker

_SIMPLER_ATTENTION = {"flash_attention_2": "sdpa", "sdpa": "eager"}
# Raised by the user's own line, these do not depend on where tensors live.
_PLAIN_MISTAKES = (NameError, AttributeError, KeyError, ImportError, ZeroDivisionError, TypeError)


class BadIndex(IndexError):
    """The simulator found a known index outside its tensor."""


class DryRun:
    def __init__(self, workload: Workload, site: Site) -> None:
        self.site = site
        self.builder = Builder(workload, site)

    def run(
        self,
        before_last: Callable[[], None],
        generator: steps.Generate = steps.generate,
        *,
        observer: Callable[[nn.Module], Any] = contextlib.nullcontext,
    ) -> None:
        """Load the model and take its steps."""
        site, tracker = self.site, self.site.tracker
        pretrained = self.builder.workload.probe_weights == "pretrained" and not site.simulated
        torch.manual_seed(0)
        capture = Capture(simulated=site.simulated) if self.builder.workload.compile else None
        with _collector_off(), contextlib.ExitStack() as stack:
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
            batch = site.receive(lambda: make_batch(workload, InputSpec(model), site.device))
            stack.enter_context(observer(model))
            stack.enter_context(step_context(workload))
            with capture.capturing() if capture else torch.compiler.set_stance("force_eager"):
                steps.run_steps(
                    model, workload, batch, before_last=before_last, generator=generator
                )
            stack.close()
            if tracker:
                tracker.finish()
        if capture:
            self.builder.notes += capture.conclude(batch, workload, profile.max_seq_len)
        if profile.modality == "multimodal" and not workload.inputs and "pixel_values" not in batch:
            self.builder.notes.append(
                "the model ran on text alone; inputs= can add its other inputs"
            )

    def _track(self, tracker: Tracker, stack: contextlib.ExitStack) -> None:
        workload = self.builder.workload
        tracker.passes_on = bool(workload.parallel or workload.compile)
        if workload.compile:
            private.never_compiled(tracker)
        if workload.parallel:
            stack.enter_context(tracker.following_resizes())
        stack.enter_context(tracker)

    def result(self, outcome: Outcome, **fields: Any) -> Result:
        notes = (*self.builder.notes, *fields.pop("notes", ()))
        return Result(
            outcome=outcome,
            source=SIMULATED if self.site.simulated else MEASURED,
            defaults=self.builder.defaults,
            model=self.builder.profile,
            notes=tuple(dict.fromkeys(notes)),
            **fields,
        )

    def failure(self, error: BaseException) -> Result:
        """The result of a run that raised anything but running out of memory."""
        if isinstance(error, InvalidInput | Unsupported):
            outcome = Outcome.INVALID if isinstance(error, InvalidInput) else Outcome.UNSUPPORTED
            return self.result(outcome, message=str(error), fix=error.fix)
        if isinstance(error, Undecidable):
            return self.result(Outcome.UNKNOWN, message=str(error), transient=error.transient)
        workload, kind = self.builder.workload, classify_error(error)
        if kind is ErrorKind.MODEL_UNAVAILABLE:
            known = isinstance(workload.model, str) and not Path(workload.model).exists()
            message = hub_trouble(workload.model, error) if known else one_line(error)
            return self.result(Outcome.UNKNOWN, message=message, transient=True)

        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if is_project_file(frame.filename)] if self._custom else []
        where = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
        message = one_line(error) + where
        lines = [frame for frame in frames if not frame.name.startswith("__get")]
        raised_by_user = bool(own) and own[-1] is lines[-1]
        fix = self._lacking(kind, message) if not own else None
        if fix is not None:
            return self.result(Outcome.UNSUPPORTED, message=message, fix=fix)
        if limit := self._passed_limit(error):
            message = f"seq_len={workload.seq_len} is over the model's {limit} positions"
            return self.result(Outcome.INVALID, message=message, fix={"seq_len": limit})
        if self._is_mistake(error, kind, raised_by_user):
            return self.result(Outcome.INVALID, message=message)
        passing = (ErrorKind.OOM, ErrorKind.HOST_OOM, ErrorKind.NO_DEVICE, ErrorKind.DEVICE_ASSERT)
        transient = kind in passing or any(isinstance(link, OSError) for link in causes(error))
        what = "simulation" if self.site.simulated else "dry run"
        return self.result(
            Outcome.UNKNOWN, message=f"the {what} failed: {message}", transient=transient
        )

    @property
    def _custom(self) -> bool:
        workload = self.builder.workload
        return bool(callable(workload.model) or workload.inputs or workload.step)

    def _lacking(self, kind: ErrorKind, message: str) -> dict[str, Any] | None:
        """If the device or the libraries cannot do what the fields ask, the way around it."""
        workload = self.builder.workload
        if kind is ErrorKind.ATTENTION and workload.attention in _SIMPLER_ATTENTION:
            return {"attention": _SIMPLER_ATTENTION[workload.attention]}
        if kind is ErrorKind.MISSING_PACKAGE and "requires the" in message:
            return {}  # transformers has named an optional dependency of this model
        if self.site.simulated:
            return None
        if kind is ErrorKind.QUANTIZATION and workload.precision in QUANTIZED:
            return (
                {"precision": sixteen_bit(self.site.hardware)}
                if "not available" in message
                else None
            )
        if kind is ErrorKind.PRECISION and "not implemented for" in message:
            return {"compute_dtype" if workload.precision in QUANTIZED else "precision": "fp32"}
        return None

    def _passed_limit(self, error: BaseException) -> int | None:
        """The config's context length, if going past it is what broke an index or a shape."""
        config, workload = self.builder.config, self.builder.workload
        limit = declared_positions(config) if config is not None else None
        if limit is None or (workload.seq_len or 0) <= limit or self._custom:
            return None
        sized = isinstance(error, RuntimeError | ValueError) and str(limit) in str(error)
        return limit if isinstance(error, IndexError) or sized else None

    def _is_mistake(self, error: BaseException, kind: ErrorKind, raised_by_user: bool) -> bool:
        """Whether the user's functions would fail like this on any device."""
        if kind is ErrorKind.LORA_TARGETS:
            return True
        if not self._custom or not isinstance(error, Exception):
            return False
        if isinstance(error, BadIndex):
            return self.builder.workload.inputs is not None
        if self.site.simulated:
            about_tensors = any(word in str(error).lower() for word in ("meta", "cuda", "numpy"))
            wrong_keys = self.builder.workload.inputs is not None and "forward()" in str(error)
            plain = (raised_by_user or wrong_keys) and isinstance(error, _PLAIN_MISTAKES)
            return plain and not about_tensors
        ours = self.builder.workload.inputs is None and self.builder.config is not None
        return raised_by_user or (
            kind is ErrorKind.OTHER and not ours and not isinstance(error, OSError)
        )


@contextlib.contextmanager
def _collector_off() -> Iterator[None]:
    """Tensors in reference cycles are freed between steps, not at some point that varies."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
