"""One hook: where it sits, when it runs, and how it has fared."""

from __future__ import annotations

import functools
import time
import traceback
from collections import Counter
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import register_multi_grad_hook
from torch.utils.module_tracker import ModuleTracker

from .._core.errors import InvalidInput, require_count, unknown_name
from .conditions import Condition
from .event import Event, flatten, loss_in

MOMENTS = ("forward", "backward", "gradients")
_MAX_ERRORS = 5
_AUTOGRAD = ModuleTracker()  # never entered: it only tells whether backward is running


@dataclass
class Clock:
    """What the hooks of one test share."""

    step: int = 0
    scaled: bool = False


@dataclass(frozen=True, kw_only=True)
class Schedule:
    on: tuple[str, ...]
    every: int = 1
    steps: Container[int] | None = None
    at_most: int | None = None
    """For each layer."""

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
        listed = self.steps is None or step in self.steps
        return listed and step % self.every == 0 and runs != self.at_most


class _Tap:
    """A forward hook that goes dead in a copy or a pickle of its model."""

    def __init__(self, listener: Callable[[Any, Any], None] | None = None) -> None:
        self._listener = listener

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if self._listener:
            self._listener((args, kwargs), output)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Tap, ()


class Hook:
    """It only reads: outputs and gradients are the same with and without it."""

    def __init__(
        self,
        name: str,
        layers: Mapping[str, nn.Module],
        schedule: Schedule,
        condition: Condition,
        action: Callable[[Hook, Event, str], None],
        clock: Clock,
    ) -> None:
        self.name = name
        self.enabled = True
        self.records: list[Any] = []
        """What it has gathered, in order."""
        self.checks = 0
        """How often its condition was evaluated."""
        self.runs = 0
        """How often that held, so that it acted."""
        self.last_step: int | None = None
        self.total_seconds = 0.0
        """Spent on its condition and its action."""
        self.errors = 0
        self.tracebacks: list[str] = []
        self._layers, self._names = dict(layers), list(layers)
        if schedule.on == ("gradients",) and not any(map(self._parameters, layers)):
            raise InvalidInput("none of these layers has a trainable parameter")
        self._schedule, self._condition, self._action, self._clock = (
            schedule,
            condition,
            action,
            clock,
        )
        self._runs = Counter[str]()
        self._touched: set[str] = set()
        self._had_loss: bool | None = None
        self._loss_in_forward = self._busy = False
        self._handles: list[Any] = []
        self._on_tensors: dict[str, list[Any]] = {}
        for layer, module in layers.items():
            self._attach(layer, module)

    @property
    def mean_seconds(self) -> float:
        return self.total_seconds / self.checks if self.checks else 0.0

    def __getitem__(self, layer: str) -> list[Any]:
        """The records of one layer."""
        if layer not in self._names:
            raise unknown_name("layer of this hook", layer, self._names)
        return [record for record in self.records if record.layer == layer]

    def disable(self) -> None:
        self.enabled = False

    def enable(self) -> None:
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
        """A parameter belongs to the innermost of the watched layers that hold it."""
        found, pending = [], [self._layers[layer]]
        watched = set(self._layers.values())
        while pending:
            module = pending.pop()
            found += [p for p in module.parameters(recurse=False) if p.requires_grad]
            pending += [child for child in module.children() if child not in watched]
        return list(dict.fromkeys(found))

    def _forward(self, layer: str, args: Any, output: Any) -> None:
        if not self._due(layer):
            return
        tensors = flatten(output)
        if "forward" in self._schedule.on and not _AUTOGRAD.is_bw:  # else a checkpoint recomputes
            loss = loss_in(output)
            self._loss_in_forward = loss is not None
            self._run(layer, "forward", tensors, inputs=flatten(args), loss=loss)
        learning = [tensor for tensor in tensors if tensor.requires_grad]
        if "backward" in self._schedule.on and learning and layer in self._layers:
            handles = self._on_tensors.setdefault(layer, [])
            # A leaf outlives its step. Its earlier hook would fire along with the new one.
            while handles and any(tensor.is_leaf for tensor in learning):
                handles.pop().remove()
            arrived = functools.partial(self._backward, layer)
            one = len(learning) == 1
            handles.append(
                learning[0].register_hook(arrived)
                if one
                else register_multi_grad_hook(learning, arrived)
            )

    def _backward(self, layer: str, gradients: Any) -> None:
        if self._due(layer):
            self._run(layer, "backward", flatten(gradients))

    def _after_backward(self, loss: float | None) -> None:
        """Called once a whole backward pass is over."""
        touched, self._touched = self._touched, set()
        for layer in [layer for layer in reversed(self._layers) if layer in touched]:
            if self._due(layer):
                gradients = [p.grad for p in self._parameters(layer) if p.grad is not None]
                repeated = self._loss_in_forward and self._condition.quantity == "loss"
                self._run(layer, "gradients", gradients, loss=None if repeated else loss)

    def _problem(self) -> str | None:
        """A reason for the hook to fail its test."""
        if self.errors:
            return f"{self.name} raised {self.errors} time(s); the first:\n{self.tracebacks[0]}"
        if self._condition.quantity == "loss" and self._had_loss is False:
            return f'{self.name} never saw a loss; that of backward() needs on="gradients"'
        return None

    def _due(self, layer: str) -> bool:
        live = self.enabled and not self._busy and layer in self._layers
        return live and self._schedule.due(self._clock.step, self._runs[layer])

    def _run(
        self, layer: str, on: str, tensors: Any, *, inputs: Any = (), loss: Any = None
    ) -> None:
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
                    step=self._clock.step,
                    tensors=tuple(tensor.detach() for tensor in tensors),
                    inputs=tuple(tensor.detach() for tensor in inputs),
                    loss=loss,
                    scaled=self._clock.scaled,
                )
                finding = self._condition.test(event)
                if finding is not None:
                    self._runs[layer] += 1
                    self.runs, self.last_step = self.runs + 1, event.step
                    self._action(self, event, finding)
        except Exception:  # raising here would break the model's pass in a place of our making
            self.errors += 1
            if len(self.tracebacks) < _MAX_ERRORS:
                self.tracebacks.append(traceback.format_exc())
        finally:
            self._busy = False
            self.total_seconds += time.perf_counter() - start
