"""Build a model on a simulated device."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import torch
from torch import nn

from ..._core.allocator.trace import WARMUP
from ..._core.backends import BACKENDS
from ..._core.device import Device
from ..._core.result import META
from ..._ml import torch_compat as compat
from ..._ml.models.context import BuildContext, tensors_in_move_order
from ..._ml.models.weightless import loading_no_weights
from .parallel.ranks import replicate_alone
from .tracer import Tracer

_Answer = TypeVar("_Answer")


class SimulatedBuildContext(BuildContext):
    """Builds models and batches from meta tensors.

    Host tensors are meta tensors too, so moving one to the device only starts to count it.
    """

    engine = META
    tracker: Tracer

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer.hardware, tracer)
        self.device = torch.device("meta")

    def choose(self, rule: Callable[[Device], _Answer]) -> _Answer:
        return self.tracker.choose(rule)

    def stand_in(self, weight: torch.Tensor) -> torch.Tensor:
        return weight

    def staging(self) -> BuildContext:
        """Return the context that holds a model until it is sharded."""
        return self if self.tracker.on_cpu else _HostContext(self.tracker)

    def replicate(self, model: nn.Module) -> nn.Module:
        return replicate_alone(model)

    @contextlib.contextmanager
    def host(self) -> Iterator[None]:
        """Build tensors for the host, without loading weights. They count only on a CPU target."""
        counting = contextlib.nullcontext() if self.tracker.on_cpu else self.untracked()
        with counting, self.device, loading_no_weights(self):
            yield

    @contextlib.contextmanager
    def outline(self) -> Iterator[None]:
        """Build a model on the meta device without counting its tensors."""
        with self.untracked(), self.device:
            yield

    def fetch(self, tensor: torch.Tensor, *, weight: bool = True) -> torch.Tensor:
        """Count a tensor as moved to the device. A weight's values become unknown."""
        tensor = tensor.to(self.device)
        if weight:
            self.tracker.values.forget(compat.storage_id(tensor))
        return self._track(tensor)

    def fill(self, model: nn.Module) -> None:
        """Do nothing, since a simulation needs no weight values."""

    def place(self, model: nn.Module) -> None:
        """Count the model's tensors in the order in which ``Module.to`` moves them."""
        if not all(tensor.is_meta for tensor in tensors_in_move_order(model)):
            with self.untracked():
                model.to(self.device)
        if self.layer_map:
            self._place_on_cards(model)
            return
        buffers = set(model.buffers())
        for tensor in tensors_in_move_order(model):
            self.fetch(tensor, weight=tensor not in buffers)

    def warm_up(self, sizes: Mapping[str, int]) -> None:
        """Allocate and free the large block with which transformers warms up the allocator."""
        if self.hardware.kind in BACKENDS:
            size = sum(size * self.copies(name) for name, size in sizes.items())
            self.tracker.free(self.tracker.scratch(size, WARMUP))


class _HostContext(SimulatedBuildContext):
    """Builds in the RAM beside a simulated card, where nothing is counted."""

    def _track(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def place(self, model: nn.Module) -> None:
        with self.untracked():
            super().place(model)
