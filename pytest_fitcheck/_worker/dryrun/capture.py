"""Observing ``torch.compile`` in a step: its graph breaks, and the lengths that a graph serves."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from ..._core.error_kinds import causes
from ..._core.errors import InvalidInput, Undecidable, Unsupported, one_line
from ..._core.result import DEVICE, META
from ..._core.workload import Workload
from ..._ml import torch_compat as compat
from ..._ml.models.compiling import token_shape

_EAGER = {"compile": False}
_NO_COMPILER = {"InvalidCxxCompiler", "TritonMissing", "GPUTooOldForTriton"}
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH = str(Path(torch.__file__).parent)
_MAX_NOTED = 10


class CompileCapture(logging.Handler):
    """Collects the graphs, graph breaks and length guards of a compiled step.

    The ``meta`` engine runs AOTAutograd's forward and backward graphs unfused. The others use
    inductor.
    """

    def __init__(self, engine: str, inductor_options: Mapping[str, object] | None = None) -> None:
        super().__init__()
        self._backend = compat.backend("aot_eager" if engine == META else "inductor")
        if inductor_options and engine != META:
            self._backend = functools.partial(self._backend, config_patches=inductor_options)
        self._engine = engine
        self._breaks: dict[str, None] = {}
        self._guards: list[compat.LengthGuard] = []
        self._graphs = 0

    @contextlib.contextmanager
    def capturing(self) -> Iterator[None]:
        """Compile through this object within the context, starting from empty caches."""
        torch.compiler.reset()
        try:
            with (
                torch.compiler.set_stance("default", force_backend=self._compile),
                compat.graph_breaks_to(self),
                compat.visible_allocations(),
                compat.meta_literals() if self._engine == META else contextlib.nullcontext(),
            ):
                yield
        except Exception as error:
            self._raise_if_known(error)
            raise
        finally:
            torch.compiler.reset()

    def emit(self, record: logging.LogRecord) -> None:
        """Record the graph break that dynamo logged."""
        text = record.getMessage()
        if reason := _reason(text.partition("Graph Break Reason:")[2]):
            frames = _FRAME.findall(text.partition("Most recent bytecode")[0])
            self._breaks[f"{_place(frames)}: {reason}"] = None

    def check(self, batch: object, workload: Workload, limit: int | None) -> list[str]:
        """Return notes on what was compiled.

        Raise ``InvalidInput`` for a graph break that the mark forbids, or if a dynamic graph cannot
        serve every length up to the workload's. ``limit`` is the model's longest sequence.
        """
        if self._breaks and workload.compile is not True:
            raise InvalidInput(f"graph break at {next(iter(self._breaks))}", fix=_EAGER)
        notes = [f"graph break at {place}" for place in list(self._breaks)[:_MAX_NOTED]]
        if self._engine == META:
            notes.append("compiled memory is that of the captured graphs, before fusion")
        if not self._graphs:
            notes.append("the step ran no compiled code")
        rows, length = token_shape(batch) or (0, 0)
        if workload.compile == "dynamic" and length:
            budget = workload.seq_len * (workload.batch_size if rows == 1 else 1)
            longest = max(min(budget, limit or budget), length)
            for guard in self._guards:
                if (bad := guard.first_failure(range(2, longest + 1))) is not None:
                    raise InvalidInput(
                        f"one graph cannot serve lengths 2 to {longest}: {guard.place} "
                        f"assumes {guard.text}, so {bad} tokens force a recompile",
                        fix=_EAGER,
                    )
            if length < longest:
                notes.append(
                    f"memory is for the {length} tokens that inputs gave, not for {longest}"
                )
        return notes

    def _compile(
        self, graph: torch.fx.GraphModule, inputs: Sequence[object], **options: object
    ) -> object:
        self._graphs += 1
        self._guards += compat.length_guards()
        return self._backend(graph, inputs)

    def _raise_if_known(self, error: Exception) -> None:
        """Raise fitcheck's own error if ``error`` is a missing compiler or a graph break."""
        for link in causes(error):
            inner = getattr(link, "inner_exception", link)
            if type(inner).__name__ in _NO_COMPILER:
                message = f"this machine cannot compile: {one_line(inner, 160)}"
                if self._engine != DEVICE:  # the machine with the card may be able to
                    raise Undecidable(message, transient=True)
                raise Unsupported(message, fix=_EAGER)
        if compat.is_graph_break(error):
            frames = [
                (frame.filename, frame.lineno) for frame in getattr(error, "real_stack", None) or ()
            ]
            reason = _reason(str(error))
            raise InvalidInput(f"graph break at {_place(frames)}: {reason}", fix=_EAGER) from error


def _reason(text: str) -> str:
    """Return the first line of dynamo's message that is not a heading."""
    lines = filter(None, map(str.strip, text.splitlines()))
    for line in lines:
        if not line.endswith(":") and not line.startswith("Encountered graph"):
            return line
    return ""


def _place(frames: Sequence[tuple[str, int | str]]) -> str:
    """Return ``file:line`` for the innermost frame, preferring those outside torch."""
    own = [(file, line) for file, line in frames if not file.startswith(_TORCH)] or frames
    if not own:
        return "an unknown line"
    path, line = Path(own[-1][0]), own[-1][1]
    _, installed, in_package = path.as_posix().rpartition("-packages/")
    return f"{in_package if installed else path.name}:{line}"
