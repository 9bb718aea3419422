"""The steps of building a model that differ between a real device and a simulated one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING, TypeVar, cast

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ..._core.backends import CARD_TYPES
from ..._core.device import Device
from ..._core.errors import Undecidable
from ..._core.result import DEVICE, META
from .. import torch_compat as compat
from ..devices import torch_device_of
from ..tracing.operators import tensors_in
from ..tracing.tracker import Tracker
from .libraries import require
from .model_profile import unwrapped
from .parallel.layer_map import LayerMap, usable_bytes

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

_STANDARD_DEVIATION = 0.02  # transformers' usual initializer_range
_LARGE = 1 << 20  # elements

STAND_IN = "_fitcheck_stand_in"
"""The attribute of a parameter that holds what ``stand_in`` returned for it."""

_Batch = TypeVar("_Batch")
_Answer = TypeVar("_Answer")


class Routing(Enum):
    """How many tokens each rank's experts get under expert parallelism."""

    REAL = auto()
    """Those that the router sends there."""
    BALANCED = auto()
    SKEWED = auto()
    """As many as can go to one rank."""


class BuildContext:
    """Move models and batches to a real device, reporting each tensor to the tracker, if any.

    The simulated and the virtual engine each have a subclass.
    """

    engine = DEVICE

    def __init__(self, hardware: Device, tracker: Tracker | None = None) -> None:
        self.hardware = hardware
        self.device = torch_device_of(hardware)
        self.tracker = tracker
        self.routing = Routing.REAL
        self.cards: Sequence[int] = ()
        """The indices of the cards that layers may be spread over, if not the first ones."""
        self.layer_map: LayerMap | None = None

    @property
    def autocast_type(self) -> str:
        """Return the device type to give to ``torch.autocast``."""
        return self.hardware.torch_device.partition(":")[0]

    def choose(self, rule: Callable[[Device], _Answer]) -> _Answer:
        """Return what a rule says of the device. A simulation remembers that it asked."""
        return rule(self.hardware)

    def shorten(self, config: PretrainedConfig) -> None:
        """Cut the config to fewer layers, if this context can make those stand for them all."""

    def adopt(self, model: nn.Module) -> None:
        """Learn the layers of a model that was just built."""

    def copies(self, name: str) -> int:
        """Return how many of the whole model's parameters the one with this name stands for."""
        return 1

    def stand_in(self, weight: torch.Tensor) -> torch.Tensor:
        """Return a tensor like ``weight`` that computes on the device and takes no memory."""
        raise Undecidable(
            "a checkpoint that is quantized this way runs for real only with its own weights; "
            'use probe_weights="pretrained"',
            transient=True,
        )

    def staging(self) -> BuildContext:
        """Return the context of the host, where a model stays until it is sharded."""
        if self.hardware.kind == "cpu":
            return self
        return BuildContext(Device(kind="cpu", name="", total_bytes=None))

    def map_layers(self, count: int) -> None:
        """Have the model's layers spread over ``count`` cards, the first of which gets batches."""
        self.layer_map = LayerMap(self.cards or range(count), self.choose(usable_bytes))
        if self.engine != META:
            self.device = torch.device(self.device.type, self.layer_map.cards[0])

    def plan_cards(self, model: nn.Module, packed: Mapping[str, int], share: float = 1.0) -> None:
        """Choose each layer's card, if there are several. ``LayerMap.plan`` has the arguments."""
        if self.layer_map:
            self.layer_map.plan(model, packed, share)

    def card_of(self, name: str) -> int | None:
        """Return the card of a module or parameter, if the layers are spread over several."""
        return self.layer_map.card_of(name) if self.layer_map else None

    @contextlib.contextmanager
    def on_card(self, index: int | None) -> Iterator[None]:
        """Move tensors to this card within the context. ``None`` stands for the usual one."""
        usual = self.device
        self.device = usual if index is None else torch.device(usual.type, index)
        try:
            yield
        finally:
            self.device = usual

    def dispatch(self, model: nn.Module, layer_map: LayerMap) -> None:
        """Make each layer move its inputs to its card, and the model its outputs to the first."""
        skipped = getattr(model, "_skip_keys_device_placement", None)
        accelerate = require("accelerate", 'parallel="device_map"')
        accelerate.dispatch_model(model, layer_map.by_name, skip_keys=skipped)

    def replicate(self, model: nn.Module) -> nn.Module:
        """Return the model wrapped in ``DistributedDataParallel``."""
        return nn.parallel.DistributedDataParallel(model)

    def host(self) -> contextlib.AbstractContextManager[object]:
        """Wrap code that builds tensors in RAM, to be moved to the device afterwards."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def outline(self) -> Iterator[None]:
        """Put the weight matrices made inside on the meta device, and restore the random state.

        Convolutions and small matrices outside linear and embedding layers stay real, since many
        get their values from ``__init__``.
        """

        def to_placeholder(
            module: nn.Module, name: str, value: nn.Parameter
        ) -> nn.Parameter | None:
            if type(value) is not nn.Parameter or value.is_meta or value.dim() < 2:
                return None
            plain = isinstance(module, nn.Linear | nn.Embedding) and name == "weight"
            if not plain and (
                value.numel() < _LARGE
                or hasattr(module, "kernel_size")
                or name.startswith("original")
            ):
                return None
            return nn.Parameter(value.data.to("meta"), value.requires_grad)

        # torch uses the parameter that a hook returns, though its annotation says None.
        hook = cast(Callable[..., None], to_placeholder)
        placeholders = register_module_parameter_registration_hook(hook)
        with placeholders, self.untracked(), torch.random.fork_rng(devices=[]):
            yield

    def untracked(self) -> contextlib.AbstractContextManager[object]:
        """Keep the tracker from counting the tensors made inside."""
        return self.tracker.paused() if self.tracker else contextlib.nullcontext()

    def tracked(self) -> contextlib.AbstractContextManager[object]:
        """Count tensors again within ``untracked``."""
        return self.tracker.resumed() if self.tracker else contextlib.nullcontext()

    def fetch_uncounted(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a copy on the device that is not counted, as a real load would not make it."""
        fetched = self.fetch(tensor)
        if self.tracker:
            self.tracker.discharge(fetched)
        return fetched

    def fetch(self, tensor: torch.Tensor, *, weight: bool = True) -> torch.Tensor:
        """Return a weight or a buffer on the device. A meta tensor becomes random numbers."""
        if not tensor.is_meta:
            return self._track(tensor.to(self.device))
        values = torch.zeros(tensor.shape, dtype=tensor.dtype, device=self.device)
        return values.normal_(0, _STANDARD_DEVIATION) if values.is_floating_point() else values

    def fill(self, model: PreTrainedModel) -> None:
        """Replace an outline's meta tensors with weights that the model initialises itself."""
        if self.tracker:
            self.tracker.expect(sum(p.nbytes for p in model.parameters()))
        made: dict[nn.Parameter, nn.Parameter] = {}
        for path, module in model.named_modules():
            vars(module).pop("_is_hf_initialized", None)
            for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if old.is_meta:
                    if old not in made:
                        with self.on_card(self.card_of(f"{path}.{name}".lstrip("."))):
                            values = torch.zeros(old.shape, dtype=old.dtype, device=self.device)
                        made[old] = nn.Parameter(values, old.requires_grad)
                    setattr(module, name, made[old])
        self.place(model)
        if isinstance(model, transformers.PreTrainedModel):
            model.initialize_weights()
        else:
            for weight in made.values():
                weight.detach().normal_(0, _STANDARD_DEVIATION)

    def place(self, model: nn.Module) -> None:
        """Move the model to the device, and count its parameters and buffers."""
        if self.layer_map:
            self._place_on_cards(model)
            return
        model.to(self.device)
        for tensor in tensors_in_move_order(model):
            self._track(tensor)

    def _place_on_cards(self, model: nn.Module) -> None:
        inner = unwrapped(model)
        named = [*inner.named_parameters(), *inner.named_buffers()]
        for name, tensor in (
            *named,
            *(("", each) for each in model.parameters() if self.engine == META),
        ):
            if STAND_IN not in vars(tensor):
                with self.on_card(self.card_of(name)):
                    moved = self.fetch(tensor.data, weight=isinstance(tensor, nn.Parameter))
                if moved.device != tensor.device:
                    tensor.data = moved

    def receive(self, make: Callable[[], _Batch]) -> _Batch:
        """Return the batch that ``make`` builds, and count its tensors as on the device."""
        with self.untracked() if self.engine == META else contextlib.nullcontext():
            batch = make()
        for tensor in tensors_in(compat.tree_leaves(batch)):
            self._track(tensor)
        return batch

    def warm_up(self, sizes: Mapping[str, int]) -> None:
        """Allocate and free one block with the bytes of these parameters. The allocator keeps it.

        This follows ``caching_allocator_warmup`` in transformers' ``modeling_utils.py``.
        """
        if self.device.type in CARD_TYPES and self.hardware.total_bytes:
            size = min(sum(sizes.values()), self.hardware.total_bytes - int(1.2 * 2**30))
            with self.untracked():
                torch.empty(max(size, 0), dtype=torch.uint8, device=self.device)

    def _track(self, tensor: torch.Tensor) -> torch.Tensor:
        """Report the tensor to the tracker, if any, and return it."""
        if self.tracker:
            self.tracker.charge(tensor)
        return tensor


def tensors_in_move_order(module: nn.Module) -> Iterator[torch.Tensor]:
    """Yield tensors in the order of ``Module.to``: children, then parameters, then buffers."""
    for child in module.children():
        yield from tensors_in_move_order(child)
    counted = (p for p in module.parameters(recurse=False) if STAND_IN not in vars(p))
    yield from map(compat.local_part, counted)
    yield from module.buffers(recurse=False)
