"""The object behind the ``fit_watch`` fixture."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, TypeVar

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from ..._core import patches
from ..._core.errors import InvalidInput, unknown_name
from ..._core.files import write_atomically
from ..._core.units import format_size, parse_size
from .conditions import parse_condition
from .event import Event, TensorStats, dense, loss_in, statistics
from .hook import Hook, Schedule, TrainingState
from .layers import ROOT, Layers, leaves, named_layers, select
from .records import Activation, Alert, GradientFlow, Record, Snapshot

if TYPE_CHECKING:
    from typing_extensions import Unpack

LEVELS = ("info", "warning", "critical")
_OPTIONS = ("on", "when", "every", "steps", "once", "at_most", "name")
# These run at one moment by default, so that their records do not mix outputs and gradients.
_SINGLE_MOMENT_KINDS = ("stats", "record", "snapshot")
_Record = TypeVar("_Record", bound=Record)
_When = str | Callable[[Event], object] | None


class _BaseOptions(TypedDict, total=False):
    """The options of every hook except ``when``, which ``alert`` takes as a required argument."""

    on: str | Sequence[str]
    every: int
    steps: Container[int] | None
    once: bool
    at_most: int | None
    name: str | None


class _Options(_BaseOptions, total=False):
    when: _When


class Watch:
    """Attaches hooks to the layers of models, for the length of one test.

    Each method that takes a model returns its new hook. They all take the options ``on``, ``when``,
    ``every``, ``steps``, ``once``, ``at_most`` and ``name``.
    """

    def __init__(self, folder: Callable[[], Path], debug: Callable[[Event], bool]) -> None:
        """Start with no hooks.

        ``folder`` returns the default folder for snapshots. ``debug`` enters a debugger, and
        returns whether it could.
        """
        self.hooks: list[Hook[Record]] = []
        self.alerts: list[Alert] = []
        self._folder, self._debug = folder, debug
        self._training = TrainingState()
        self._patches = contextlib.ExitStack()

    @property
    def step(self) -> int:
        """Return the step. It starts at 0, advances with each optimizer step, and can be set."""
        return self._training.step

    @step.setter
    def step(self, value: int) -> None:
        self._training.step = value

    def stats(
        self, model: nn.Module, layers: Layers | None = None, **options: Unpack[_Options]
    ) -> Hook[TensorStats]:
        """Record statistics of each layer's first output."""

        def action(hook: Hook[TensorStats], event: Event, finding: str) -> None:
            hook.records.append(statistics(event))

        return self._add("stats", model, layers, leaves, action, options)

    def gradients(
        self,
        model: nn.Module,
        layers: Layers | None = None,
        *,
        vanishing: float = 1e-7,
        exploding: float = 1e3,
        **options: Unpack[_Options],
    ) -> Hook[GradientFlow]:
        """Record the norm of each layer's gradients after every backward pass."""
        if (
            not all(isinstance(x, int | float) for x in (vanishing, exploding))
            or vanishing >= exploding
        ):
            raise InvalidInput("vanishing and exploding must be numbers, and vanishing the smaller")

        def action(hook: Hook[GradientFlow], event: Event, finding: str) -> None:
            norm = event.grad_norm
            flag = None
            if not norm <= exploding and not event.scaled:  # NaN counts as exploding
                flag = "exploding"
            elif norm < vanishing:
                flag = "vanishing"
            hook.records.append(GradientFlow(event.layer, event.step, norm, flag))

        return self._add(
            "gradients", model, layers, named_layers, action, {"on": "gradients", **options}
        )

    def record(
        self,
        model: nn.Module,
        layers: Layers | None = None,
        *,
        max_bytes: int | str = "256MiB",
        **options: Unpack[_Options],
    ) -> Hook[Activation]:
        """Record copies of each layer's first output. Stop with a warning at ``max_bytes``."""
        limit = room = max_bytes if isinstance(max_bytes, int) else parse_size(max_bytes)

        def action(hook: Hook[Activation], event: Event, finding: str) -> None:
            nonlocal room
            room -= dense(event.tensors[0]).nbytes
            if room < 0:
                self._alert(event, "warning", f"{hook.name} stopped at {format_size(limit)}")
                hook.remove()
            else:
                copy = event.tensors[0].to("cpu", copy=True)
                hook.records.append(Activation(event.layer, event.step, copy))

        return self._add("record", model, layers, leaves, action, options)

    def snapshot(
        self,
        model: nn.Module,
        layers: Layers | None = None,
        *,
        folder: str | Path | None = None,
        **options: Unpack[_Options],
    ) -> Hook[Snapshot]:
        """Save each event's tensors as a safetensors file, by default in ``tmp_path``."""
        from safetensors.torch import save

        home, number = Path(folder) if folder else self._folder(), len(self.hooks)

        def action(hook: Hook[Snapshot], event: Event, finding: str) -> None:
            groups = {
                "output" if event.on == "forward" else "gradient": event.tensors,
                "input": event.inputs,
            }
            tensors = {
                f"{kind}.{index}": tensor.to_dense().to("cpu", copy=True).contiguous()
                for kind, group in groups.items()
                for index, tensor in enumerate(group)
            }
            stem = re.sub(r"[^\w.-]", "", event.layer)[-100:]
            path = home / f"{number}-{hook.runs:04}-step{event.step}-{stem}.safetensors"
            write_atomically(path, save(tensors, {"layer": event.layer, "step": str(event.step)}))
            hook.records.append(Snapshot(event.layer, event.step, path))

        return self._add("snapshot", model, layers, _root, action, options)

    def alert(
        self,
        model: nn.Module,
        layers: Layers | None = None,
        *,
        when: _When,
        level: str = "warning",
        message: str | None = None,
        **options: Unpack[_BaseOptions],
    ) -> Hook[Alert]:
        """Record an alert whenever ``when`` holds. A critical one fails the test."""
        if level not in LEVELS:
            raise unknown_name("level", level, LEVELS)

        def action(hook: Hook[Alert], event: Event, finding: str) -> None:
            hook.records.append(
                self._alert(event, level, f"{message}: {finding}" if message else finding)
            )

        return self._add("alert", model, layers, _root, action, {"when": when, **options})

    def assert_finite(
        self, model: nn.Module, layers: Layers | None = None, **options: Unpack[_Options]
    ) -> Hook[Alert]:
        """Fail the test if an output or a gradient is not finite, naming the first such layer."""

        def action(hook: Hook[Alert], event: Event, finding: str) -> None:
            hook.records.append(self._alert(event, "critical", finding))
            hook.remove()  # later layers would only repeat the finding

        return self._add(
            "assert_finite", model, layers, named_layers, action, {"when": "nonfinite", **options}
        )

    def call(
        self,
        model: nn.Module,
        layers: Layers | None = None,
        *,
        callback: Callable[[Event], object],
        **options: Unpack[_Options],
    ) -> Hook[Record]:
        """Call a function with each event. If it raises, the test fails."""
        if not callable(callback):
            raise InvalidInput(f"callback must be a function of the event, not {callback!r}")
        return self._add(
            "call", model, layers, _root, lambda hook, event, finding: callback(event), options
        )

    def pause(
        self, model: nn.Module, layers: Layers | None = None, **options: Unpack[_Options]
    ) -> Hook[Record]:
        """Stop in pytest's debugger, with ``event`` in scope. Without a terminal, leave a note."""

        def action(hook: Hook[Record], event: Event, finding: str) -> None:
            if not self._debug(event):
                self._alert(event, "info", "did not pause, for want of a terminal")

        return self._add("pause", model, layers, _root, action, options)

    def disable(self) -> None:
        """Disable every hook until ``enable`` is called."""
        for hook in self.hooks:
            hook.disable()

    def enable(self) -> None:
        """Enable every hook again."""
        for hook in self.hooks:
            hook.enable()

    def remove(self) -> None:
        """Detach every hook for good. The records stay until the test ends."""
        for hook in self.hooks:
            hook.remove()

    def _close(self) -> None:
        """Remove the hooks, undo the patches to torch, and free the records."""
        self.remove()
        self._patches.close()
        for hook in self.hooks:
            hook.records.clear()

    def _alert(self, event: Event, level: str, message: str) -> Alert:
        self.alerts.append(Alert(event.layer, event.step, level, message))
        return self.alerts[-1]

    def _add(
        self,
        kind: str,
        model: nn.Module,
        layers: Layers | None,
        default: Callable[[nn.Module], Mapping[str, nn.Module]],
        action: Callable[[Hook[_Record], Event, str], object],
        options: _Options,
    ) -> Hook[_Record]:
        """Check the options, attach a hook, and return it. ``default`` gives default layers."""
        for option in options:
            if option not in _OPTIONS:
                raise unknown_name("option", option, _OPTIONS)
        chosen = default(model) if layers is None else select(model, layers)
        condition = parse_condition(options.get("when"))
        moments = condition.moments[:1] if kind in _SINGLE_MOMENT_KINDS else condition.moments
        on = options.get("on", moments)
        if "forward" in on and (kind == "gradients" or condition.quantity == "grad_norm"):
            raise InvalidInput('there is no gradient in forward; use on="gradients"')
        schedule = Schedule(
            on=(on,) if isinstance(on, str) else tuple(on),
            every=options.get("every", 1),
            steps=options.get("steps"),
            at_most=1 if options.get("once") else options.get("at_most"),
        )
        if not self.hooks:
            self._follow_training()
        name = options.get("name") or f"{kind} #{len(self.hooks) + 1}"
        hook = Hook(name, chosen, schedule, condition, action, self._training)
        self.hooks.append(hook)
        return hook

    def _follow_training(self) -> None:
        """Patch torch to report optimizer steps, gradient scaling and the end of each backward."""
        backward: Callable[..., None] = torch.autograd.backward
        scale: Callable[..., object] = torch.amp.GradScaler.scale
        depth, unscaled = 0, None

        def advance(*_: object) -> None:
            self._training.step += 1

        def note_scaling(scaler: torch.amp.GradScaler, outputs: object) -> object:
            nonlocal unscaled
            self._training.scaled, unscaled = scaler.is_enabled(), loss_in(outputs)
            return scale(scaler, outputs)

        def then_gradients(tensors: object, *args: object, **kwargs: object) -> None:
            nonlocal depth
            depth += 1
            try:
                backward(tensors, *args, **kwargs)
            finally:
                depth -= 1
            if depth:  # a reentrant checkpoint's backward ran inside the real one
                return
            for hook in self.hooks:
                hook._after_backward(unscaled if self._training.scaled else loss_in(tensors))

        self._patches.enter_context(register_optimizer_step_post_hook(advance))
        self._patches.enter_context(patches.patched({"torch:amp.GradScaler.scale": note_scaling}))
        self._patches.enter_context(patches.patched({"torch:autograd.backward": then_gradients}))


def _root(model: nn.Module) -> dict[str, nn.Module]:
    return {ROOT: named_layers(model)[ROOT]}
