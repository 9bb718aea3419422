"""Tracing a model with only five layers, while noting which layer each allocation belongs to."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ...._core.allocator.trace import TENSOR, Allocation, Trace
from ...._core.device import Device
from ...._core.workload import Workload
from ...._ml import torch_compat as compat
from ...._ml.tracing.operators import OperatorInfo, tensors_in
from ...._ml.tracing.tracker import Storage
from ..context import SimulatedBuildContext
from ..tracer import MAX_EVENTS, Tracer
from .expansion import TRACED_LAYERS, NotRepeating, expand
from .source_check import ignores_depth, per_layer_lists

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_FEWEST_LAYERS = 8  # with fewer, little time is saved
_PLAIN_LORA = {"r", "lora_alpha", "lora_dropout", "bias", "use_rslora", "use_dora"}


def may_shorten(workload: Workload) -> bool:
    """Return whether nothing in the workload can tell one layer from another, or count them."""
    targets = workload.lora_targets or ()
    names = [targets] if isinstance(targets, str) else targets
    return not (
        callable(workload.model)
        or workload.step
        or workload.compile
        or workload.parallel
        or (isinstance(workload.lora, Mapping) and not _PLAIN_LORA.issuperset(workload.lora))
        or not all(re.fullmatch(r"[a-z_][\w-]*", name) for name in names)
    )


class LayerTracer(Tracer):
    """Gives each allocation a layer: that of the running module, or else of the operands."""

    def __init__(self, hardware: Device, *, generous: bool, defers: bool) -> None:
        super().__init__(hardware, generous=generous, defers=defers)
        self.extra = 0
        """The number of layers that were left out."""
        self.prefix = "\0"
        """What the name of a layer starts with, before its number."""
        self.layer_in = functools.cache(self._layer_in)
        self.layers: dict[int, int] = {}
        """The layer of each storage, by its id. Those outside the layers count to an outer one."""
        self._layer = 0
        self._mixes_layers = False

    def whole_trace(self) -> Trace:
        """Return the trace with every layer, or raise ``NotRepeating``."""
        trace = self.finish()
        if not self.extra:
            return trace
        if self._mixes_layers or len(trace.events) * self.extra > MAX_EVENTS * (TRACED_LAYERS - 2):
            raise NotRepeating
        whole, moved = expand(trace, self.extra, functools.cache(self._renamed))
        self.guesses = {place: moved(index) for place, index in self.guesses.items()}
        return whole

    def execute(
        self, info: OperatorInfo, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> object:
        if not self.extra:
            return super().execute(info, args, kwargs)
        if (layer := self.layer_in(self.attribution.now()[2])) is not None:
            self._layer = layer
        elif info.name.startswith(("_foreach_", "_fused_")):
            result = super().execute(info, args, kwargs)
            for made, source in zip(tensors_in(result), args[0], strict=False):
                self._inherit(made, source)
            return result
        elif found := {self._layer_of(tensor) for tensor in tensors_in(args)}:
            self._mixes_layers |= len(found - {0, TRACED_LAYERS - 1}) > 1
            self._layer = max(found) or self._layer  # a shared table says nothing
        return super().execute(info, args, kwargs)

    def follow(self, tensor: torch.Tensor) -> int:
        key = super().follow(tensor)
        self.layers.setdefault(key, self._layer)
        return key

    def allocate(self, size: int, kind: int = TENSOR, category: str | None = None) -> Allocation:
        allocation = super().allocate(size, kind, category)
        allocation.layer = self._layer
        return allocation

    def forget(self, key: int) -> None:
        super().forget(key)
        self.layers.pop(key, None)

    def _charge(self, known: Storage) -> None:
        if known.allocation is None:
            self._layer = self.layers.get(known.key, 0)
        super()._charge(known)

    def _layer_of(self, tensor: torch.Tensor) -> int:
        return self.layers.get(compat.storage_id(tensor), 0) if compat.has_storage(tensor) else 0

    def _inherit(self, made: torch.Tensor, source: torch.Tensor) -> None:
        if known := self._storages.get(compat.storage_id(made)):
            self.layers[known.key] = self._layer_of(source)
            if known.allocation:
                known.allocation.layer = self.layers[known.key]

    def _layer_in(self, name: str) -> int | None:
        found = re.search(rf"(?:^|\.){re.escape(self.prefix)}(\d+)(?:\.|$)", name)
        return int(found[1]) if found else None

    def _renamed(self, name: str, shift: int) -> str:
        layer = self.layer_in(name)
        if layer is None:
            return name
        return name.replace(f"{self.prefix}{layer}", f"{self.prefix}{layer + shift}", 1)


class ShortBuildContext(SimulatedBuildContext):
    """Builds a model of equal layers with only five of them, and any other model whole."""

    tracker: LayerTracer

    def shorten(self, config: PretrainedConfig) -> None:
        count = getattr(config, "num_hidden_layers", None)
        if not isinstance(count, int) or count < _FEWEST_LAYERS or type(config) in _refused:
            return
        lists = per_layer_lists(config)
        if lists is not None and not getattr(config, "is_encoder_decoder", False):
            self.tracker.extra = count - TRACED_LAYERS
            config.num_hidden_layers = TRACED_LAYERS
            vars(config).update({name: vars(config)[name][:TRACED_LAYERS] for name in lists})

    def adopt(self, model: nn.Module) -> None:
        if self.tracker.extra:
            stacks = [
                name
                for name, module in model.named_modules()
                if isinstance(module, nn.ModuleList) and len(module) == TRACED_LAYERS
            ]
            if len(stacks) != 1 or not ignores_depth(model):
                _refused.add(type(model.config))
                raise NotRepeating
            self.tracker.prefix = f"{stacks[0]}."
            self.tracker.layer_in.cache_clear()
            self._note_layers(model)

    def copies(self, name: str) -> int:
        return 1 + self.tracker.extra * (self.tracker.layer_in(name) == TRACED_LAYERS // 2)

    def place(self, model: nn.Module) -> None:
        self._note_layers(model)  # peft has added parameters
        super().place(model)

    def _note_layers(self, model: nn.Module) -> None:
        tracer = self.tracker
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            tracer.layers[compat.storage_id(tensor)] = tracer.layer_in(name) or 0


_refused: set[type] = set()
"""The classes of config whose models were found to depend on their depth."""
