"""One hook: its layers, its schedule, and its counters."""

from __future__ import annotations

import functools
import time
import traceback
from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import nn
from torch.autograd.graph import register_multi_grad_hook
from torch.utils.hooks import RemovableHandle
from torch.utils.module_tracker import ModuleTracker

from ..._core.errors import InvalidInput, require_count, unknown_name
from .conditions import Condition
from .event import Event, flatten, loss_in
from .records import Record

MOMENTS = ("forward", "backward", "gradients")
_MAX_ERRORS = 5
_Record_co = TypeVar("_Record_co", bound=Record, covariant=True)
_AUTOGRAD = ModuleTracker()  # never entered: it only tells whether backward is running


@dataclass
class TrainingState:
    """The progress of training, which all hooks of one test share."""

    step: int = 0
    scaled: bool = False
    """Whether a gradient scaler is in use."""


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """The moments and steps at which a hook runs. Bad values raise ``InvalidInput``."""

    on: tuple[str, ...]
    every: int = 1
    steps: Container[int] | None = None
    at_most: int | None = None
    """The most runs for each layer."""

    def __post_init__(self) -> None:
        for moment in self.on:
            if moment not in MOMENTS:
                raise unknown_name("on", moment, MOMENTS)
        require_count("every", self.every)
        if self.at_most is not None:
            require_count("at_most", self.at_most)
        if not isinstance(self.steps, range | list | set | None):
            raise InvalidInput(f"steps must be a range or a list, not {self.steps!r}")

    def due(self, step: int, runs: int) -> bool:
        """Return whether to check a layer at ``step``, after ``runs`` runs on that layer."""
        listed = self.steps is None or step in self.steps
        return listed and step % self.every == 0 and runs != self.at_most


class _Tap:
    """A forward hook that does nothing in a copy or a pickle of its model."""

    def __init__(self, listener: Callable[[object, object], None] | None = None) -> None:
        self._listener = listener

    def __call__(self, module: nn.Module, args: object, kwargs: object, output: object) -> None:
        if self._listener:
            self._listener((args, kwargs), output)

    def __reduce__(self) -> tuple[type[_Tap], tuple[()]]:
        return _Tap, ()


class Hook(Generic[_Record_co]):
    """Runs an action on some layers whenever its schedule and its condition allow.

    It only reads: outputs and gradients are the same with and without it.
    """

    def __init__(
        self,
        name: str,
        layers: Mapping[str, nn.Module],
        schedule: Schedule,
        condition: Condition,
        action: Callable[[Hook[_Record_co], Event, str], object],
        training: TrainingState,
    ) -> None:
        self.name = name
        self.enabled = True
        self.records: list[_Record_co] = []
        """What it has gathered, in order."""
        self.checks = 0
        """How often its condition was evaluated."""
        self.runs = 0
        """How often the condition held, so that the action ran."""
        self.last_step: int | None = None
        self.total_seconds = 0.0
        """The time spent on its condition and its action."""
        self.errors = 0
        self.tracebacks: list[str] = []
        self._layers, self._names = dict(layers), list(layers)
        if schedule.on == ("gradients",) and not any(map(self._parameters, layers)):
            raise InvalidInput("none of these layers has a trainable parameter")
        self._schedule = schedule
        self._condition = condition
        self._action = action
        self._training = training
        self._runs = Counter[str]()
        self._touched: set[str] = set()  # layers whose parameters got gradients in this backward
        self._had_loss: bool | None = None
        self._loss_in_forward = self._busy = False
        self._handles: list[RemovableHandle] = []
        self._on_tensors: dict[str, list[RemovableHandle]] = {}
        for layer, module in layers.items():
            self._attach(layer, module)

    @property
    def mean_seconds(self) -> float:
        """Return the mean time that one check took, with its action."""
        return self.total_seconds / self.checks if self.checks else 0.0

    def __getitem__(self, layer: str) -> list[_Record_co]:
        """Return the records of one layer."""
        if layer not in self._names:
            raise unknown_name("layer of this hook", layer, self._names)
        return [record for record in self.records if record.layer == layer]

    def disable(self) -> None:
        """Stop running until ``enable`` is called."""
        self.enabled = False

    def enable(self) -> None:
        """Run again after ``disable``."""
        self.enabled = True

    def remove(self) -> None:
        """Detach from the model for good. The records stay until the test ends."""
        for handles in (self._handles, *self._on_tensors.values()):
            while handles:
                handles.pop().remove()
        self._layers.clear()

    def _attach(self, layer: str, module: nn.Module) -> None:
        if {"forward", "backward"} & set(self._schedule.on):
            self._handles.append(
                module.register_forward_hook(
                    _Tap(functools.partial(self._forward, layer)), with_kwargs=True
                )
            )
        for parameter in self._parameters(layer):
            if "gradients" in self._schedule.on:
                touch = parameter.register_post_accumulate_grad_hook(
                    lambda _: self._touched.add(layer)
                )
                self._handles.append(touch)

    def _parameters(self, layer: str) -> list[nn.Parameter]:
        """Return a layer's trainable parameters, except those of watched layers inside it."""
        found, pending = [], [self._layers[layer]]
        watched = set(self._layers.values())
        while pending:
            module = pending.pop()
            found += [p for p in module.parameters(recurse=False) if p.requires_grad]
            pending += [child for child in module.children() if child not in watched]
        return list(dict.fromkeys(found))

    def _forward(self, layer: str, args: object, output: object) -> None:
        if not self._due(layer):
            return
        tensors = flatten(output)
        # A forward pass during backward is a checkpoint's recomputation, and must not count twice.
        if "forward" in self._schedule.on and not _AUTOGRAD.is_bw:
            loss = loss_in(output)
            self._loss_in_forward = loss is not None
            self._run(layer, "forward", tensors, inputs=flatten(args), loss=loss)
        differentiable = [tensor for tensor in tensors if tensor.requires_grad]
        if "backward" in self._schedule.on and differentiable and layer in self._layers:
            handles = self._on_tensors.setdefault(layer, [])
            # A leaf outlives its step. Its earlier hook would fire along with the new one.
            while handles and any(tensor.is_leaf for tensor in differentiable):
                handles.pop().remove()
            arrived = functools.partial(self._backward, layer)
            if len(differentiable) == 1:
                handles.append(differentiable[0].register_hook(arrived))
            else:
                handles.append(register_multi_grad_hook(differentiable, arrived))

    def _backward(self, layer: str, gradients: object) -> None:
        if self._due(layer):
            self._run(layer, "backward", flatten(gradients))

    def _after_backward(self, loss: float | None) -> None:
        """Run on each layer that got gradients in the backward pass that has just ended."""
        touched, self._touched = self._touched, set()
        for layer in [layer for layer in reversed(self._layers) if layer in touched]:
            if self._due(layer):
                gradients = [p.grad for p in self._parameters(layer) if p.grad is not None]
                repeated = self._loss_in_forward and self._condition.quantity == "loss"
                self._run(layer, "gradients", gradients, loss=None if repeated else loss)

    def _problem(self) -> str | None:
        """Return why the hook fails its test, or ``None``."""
        if self.errors:
            return f"{self.name} raised {self.errors} time(s); the first:\n{self.tracebacks[0]}"
        if self._condition.quantity == "loss" and self._had_loss is False:
            return f'{self.name} never saw a loss; that of backward() needs on="gradients"'
        return None

    def _due(self, layer: str) -> bool:
        live = self.enabled and not self._busy and layer in self._layers
        return live and self._schedule.due(self._training.step, self._runs[layer])

    def _run(
        self,
        layer: str,
        on: str,
        tensors: Sequence[torch.Tensor],
        *,
        inputs: Sequence[torch.Tensor] = (),
        loss: float | None = None,
    ) -> None:
        """Test the condition on one event, and run the action if it holds."""
        if not tensors:
            return
        start, self._busy = time.perf_counter(), True
        self.checks += 1
        self._had_loss = self._had_loss or loss is not None
        try:
            with torch.no_grad():
                event = Event(
                    layer=layer,
                    module=self._layers[layer],
                    on=on,
                    step=self._training.step,
                    tensors=tuple(tensor.detach() for tensor in tensors),
                    inputs=tuple(tensor.detach() for tensor in inputs),
                    loss=loss,
                    scaled=self._training.scaled,
                )
                finding = self._condition.test(event)
                if finding is not None:
                    self._runs[layer] += 1
                    self.runs, self.last_step = self.runs + 1, event.step
                    self._action(self, event, finding)
        except Exception:  # reported when the test ends, so that the model's pass can finish
            self.errors += 1
            if len(self.tracebacks) < _MAX_ERRORS:
                self.tracebacks.append(traceback.format_exc())
        finally:
            self._busy = False
            self.total_seconds += time.perf_counter() - start
