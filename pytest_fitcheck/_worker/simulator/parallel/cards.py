"""Simulating ``parallel="device_map"``: meta tensors have no index, so each storage gets a card."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...._ml.models.libraries import require
from ...._ml.models.parallel.layer_map import LayerMap
from ...._ml.tracing.operators import OperatorInfo, tensors_in
from ..context import SimulatedBuildContext
from ..tracer import Tracer

_Batch = TypeVar("_Batch")


class CardsTracer(Tracer):
    """Puts an operator's results on the card of its largest operand, or else on the latest card."""

    fixed_card: int | None = None
    """While this is set, every allocation goes there."""

    def execute(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> object:
        operands = list(filter(None, map(self.allocation_of, tensors_in(args))))
        if self.fixed_card is None and operands:
            self.card = max(operands, key=lambda operand: operand.size).card
        result = super().execute(info, args, kwargs)
        if info.name.startswith("_foreach_"):  # on cards, optimizers make a call for each
            for made, source in zip(tensors_in(result), args[0], strict=False):
                if (new := self.allocation_of(made)) and (old := self.allocation_of(source)):
                    new.card = old.card
        return result

    @contextlib.contextmanager
    def fixing(self, card: int) -> Iterator[None]:
        """Allocate on this card within the context."""
        outer, self.fixed_card, self.card = self.fixed_card, card, card
        try:
            yield
        finally:
            self.fixed_card = outer

    def moved(self, tensor: Tensor, card: int) -> Tensor:
        """Return the tensor itself if it is on the card, and else a copy there."""
        allocation = self.allocation_of(tensor)
        if allocation is None or allocation.card == card:
            return tensor
        copy: Tensor = _Copy.apply(tensor, self, allocation.card, card)
        return copy


class _Copy(torch.autograd.Function):
    """A copy to another card, whose gradient is copied back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, tracer: CardsTracer, source: int, target: int) -> Tensor:
        ctx.tracer, ctx.source = tracer, source
        with tracer.fixing(target):
            return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        with ctx.tracer.fixing(ctx.source):
            return gradients[0].clone(), None, None, None


class CardsBuildContext(SimulatedBuildContext):
    """Builds a model whose layers lie on several simulated cards."""

    tracker: CardsTracer

    def map_layers(self, count: int) -> None:
        super().map_layers(count)
        self.tracker.trace.cards = count

    @contextlib.contextmanager
    def on_card(self, index: int | None) -> Iterator[None]:
        with self.tracker.fixing(index or 0):
            yield

    def receive(self, make: Callable[[], _Batch]) -> _Batch:
        with self.on_card(0):
            return super().receive(make)

    def dispatch(self, model: nn.Module, layer_map: LayerMap) -> None:
        """Mirror ``AlignDevicesHook`` in accelerate's ``hooks.py``."""
        apply = require("accelerate", 'parallel="device_map"').utils.recursively_apply

        def move_inputs(card: int, module: nn.Module, args: object, kwargs: object) -> Any:
            inputs = apply(self.tracker.moved, (args, kwargs), card)
            self.tracker.card = card
            return inputs

        for name, mapped in model.named_modules():
            if name in layer_map.by_name:
                hook = functools.partial(move_inputs, layer_map.by_name[name])
                for module in mapped.modules():  # a list of layers is never called itself
                    module.register_forward_pre_hook(hook, with_kwargs=True)
        own_forward = model.forward  # peft calls it, and so would bypass a hook

        @functools.wraps(own_forward)
        def forward(*args: object, **kwargs: object) -> object:
            return apply(self.tracker.moved, own_forward(*args, **kwargs), 0)

        model.forward = forward
