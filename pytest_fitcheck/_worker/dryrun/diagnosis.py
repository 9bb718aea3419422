"""Telling what kind of error ended a dry run, while its traceback and its model are at hand."""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable
from pathlib import Path

from ..._core.error_kinds import ErrorKind, causes, classify_error
from ..._core.errors import InvalidInput, Undecidable, Unsupported, one_line
from ..._core.fields import QUANTIZED
from ..._core.hardware.support import sixteen_bit
from ..._core.project import is_project_file
from ..._core.recording import Ending, Recording
from ..._core.result import DEVICE, Memory, source_of
from ..._ml.checkpoints.hub import explain_hub_error
from ..._ml.models.build import Builder
from ..._ml.models.context import BuildContext
from ..._ml.models.model_profile import declared_positions
from ..._ml.models.parallel.layer_map import Spills

_SIMPLER_ATTENTION = {"flash_attention_2": "sdpa", "sdpa": "eager"}
_TRANSIENT = (ErrorKind.OOM, ErrorKind.HOST_OOM, ErrorKind.NO_DEVICE, ErrorKind.DEVICE_ASSERT)
# When the user's own code raises one of these, it would do so on any device.
_PLAIN_MISTAKES = (NameError, AttributeError, KeyError, ImportError, ZeroDivisionError, TypeError)
# A full card, a driver or the network causes these as often as the program does.
_LIBRARY_FAULT = re.compile(
    r"\b(CU|HIP|ROC)[A-Z]+_STATUS_|\bCUFFT_[A-Z]|miopenStatus"
    r"|\b(NCCL|RCCL|cuDNN|cuFFT|cusolver) error"
    r"|\bnccl[A-Z]\w+Error|\b(CUDA|HIP|CUDA driver) error: (?!device-side)|Triton Error \["
    r"|unable to find (an engine|a valid cuDNN)|cublasLt ran into|Connection (closed|reset) by",
    re.IGNORECASE,
)


class BadIndex(IndexError):
    """Raised by the simulator for an index whose value is known and is out of range."""


class Diagnosis:
    """Turns a dry run's error into a ``Recording``, which it builds by calling ``recording``."""

    def __init__(
        self, builder: Builder, context: BuildContext, recording: Callable[..., Recording]
    ) -> None:
        self._builder, self._context, self._recording = builder, context, recording
        self._simulated = context.engine != DEVICE

    def of(self, error: BaseException) -> Recording:
        """Return the recording of a run that raised an error other than the allocator's refusal."""
        if isinstance(error, InvalidInput | Unsupported):
            ending = Ending.MISTAKEN if isinstance(error, InvalidInput) else Ending.REJECTED
            return self._recording(ending, message=str(error), fix=error.fix)
        if isinstance(error, Spills):
            return self._recording(
                Ending.OUT_OF_MEMORY, message=str(error), memory=self._spilled(error)
            )
        if isinstance(error, Undecidable):
            return self._recording(Ending.RAISED, message=str(error), transient=error.transient)
        workload, kind = self._builder.workload, classify_error(error)
        if kind is ErrorKind.MODEL_UNAVAILABLE:
            known = isinstance(workload.model, str) and not Path(workload.model).exists()
            message = explain_hub_error(workload.model, error) if known else one_line(error)
            return self._recording(Ending.RAISED, message=message, transient=True)

        if kind is ErrorKind.OTHER and any(
            _LIBRARY_FAULT.search(str(link)) for link in causes(error)
        ):
            message = f"a library of the card failed, maybe for lack of memory: {one_line(error)}"
            return self._recording(Ending.RAISED, message=message, transient=True)

        frames = traceback.extract_tb(error.__traceback__)
        own = []
        if self._runs_user_code:
            own = [frame for frame in frames if is_project_file(frame.filename)]
        where = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
        message = one_line(error) + where
        lines = [frame for frame in frames if not frame.name.startswith("__get")]
        raised_by_user = bool(own) and own[-1] is lines[-1]
        fix = self._fix_for_unsupported(kind, message) if not own else None
        if fix is not None:
            return self._recording(Ending.REJECTED, message=message, fix=fix)
        if "unscale FP16 gradients" in message:
            cure = 'train fp32 weights, as precision="fp16-mixed" does, or drop the scaler'
            return self._recording(
                Ending.MISTAKEN,
                message=f"torch's gradient scaler refuses fp16 gradients{where}; {cure}",
            )
        if limit := self._passed_limit(error):
            message = f"seq_len={workload.seq_len} is over the model's {limit} positions"
            return self._recording(Ending.MISTAKEN, message=message, fix={"seq_len": limit})
        if self._is_mistake(error, kind, raised_by_user):
            return self._recording(Ending.MISTAKEN, message=message)
        transient = kind in _TRANSIENT or any(isinstance(link, OSError) for link in causes(error))
        what = "simulation" if self._simulated else "dry run"
        return self._recording(
            Ending.RAISED, message=f"the {what} failed: {message}", transient=transient
        )

    def _spilled(self, error: Spills) -> Memory:
        """Return a lower bound on the need of a model whose weights alone do not fit."""
        card, engine = self._context.hardware, self._context.engine
        need = max(error.bytes_per_card + card.context_bytes, (card.total_bytes or 0) + 1)
        return Memory(
            source=source_of(engine),
            engine=engine,
            required_bytes=need,
            at_least=True,
            resident_bytes=need,
        )

    @property
    def _runs_user_code(self) -> bool:
        workload = self._builder.workload
        return bool(callable(workload.model) or workload.inputs or workload.step)

    def _fix_for_unsupported(self, kind: ErrorKind, message: str) -> dict[str, str] | None:
        """Return the fields to change if the device or a library cannot do what they ask.

        The dict is empty if no change helps. Return ``None`` for any other error.
        """
        workload = self._builder.workload
        if kind is ErrorKind.ATTENTION and workload.attention in _SIMPLER_ATTENTION:
            return {"attention": _SIMPLER_ATTENTION[workload.attention]}
        if kind is ErrorKind.MISSING_PACKAGE and "requires the" in message:
            return {}  # transformers has named an optional dependency of this model
        if self._simulated:
            return None
        if kind is ErrorKind.QUANTIZATION and workload.precision in QUANTIZED:
            if "not available" in message:
                return {"precision": sixteen_bit(self._context.hardware)}
            return None
        if kind is ErrorKind.PRECISION and "not implemented for" in message:
            field = "compute_dtype" if workload.precision in QUANTIZED else "precision"
            return {field: "fp32"}
        return None

    def _passed_limit(self, error: BaseException) -> int | None:
        """Return the model's context length, if exceeding it is what broke an index or a shape."""
        config, workload = self._builder.config, self._builder.workload
        limit = declared_positions(config) if config is not None else None
        if limit is None or (workload.seq_len or 0) <= limit or self._runs_user_code:
            return None
        sized = isinstance(error, RuntimeError | ValueError) and str(limit) in str(error)
        return limit if isinstance(error, IndexError) or sized else None

    def _is_mistake(self, error: BaseException, kind: ErrorKind, raised_by_user: bool) -> bool:
        """Return whether the error is the user's own, and would occur on any device."""
        if kind is ErrorKind.LORA_TARGETS:
            return True
        if self._builder.profile is None and "negative dimension" in str(error):
            return True  # a size in the config
        if not self._runs_user_code or not isinstance(error, Exception):
            return False
        if isinstance(error, BadIndex):
            return self._builder.workload.inputs is not None
        if self._simulated:
            about_tensors = any(word in str(error).lower() for word in ("meta", "cuda", "numpy"))
            wrong_keys = self._builder.workload.inputs is not None and "forward()" in str(error)
            plain = (raised_by_user or wrong_keys) and isinstance(error, _PLAIN_MISTAKES)
            return plain and not about_tensors
        inputs_generated = (
            self._builder.workload.inputs is None and self._builder.config is not None
        )
        return raised_by_user or (
            kind is ErrorKind.OTHER and not inputs_generated and not isinstance(error, OSError)
        )
