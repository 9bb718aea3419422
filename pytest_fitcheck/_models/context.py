"""Where a model is built: the few acts that differ between a real device and a simulated one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from .. import _torch_compat as compat
from .._core.device import Device
from .._core.result import DEVICE, META
from .._tracing.operators import tensors_in
from .._tracing.tracker import Tracker

_STANDARD_DEVIATION = 0.02  # transformers' usual initializer_range
_LARGE = 1 << 20


class BuildContext:
    """A real device. With a tracker, it also tells that what comes onto the device."""

    engine = DEVICE

    def __init__(self, hardware: Device, tracker: Tracker | None = None) -> None:
        self.hardware = hardware
        self.device = torch.device(hardware.torch_device)
        self.tracker = tracker

    @property
    def autocast_type(self) -> str:
        return self.hardware.torch_device.partition(":")[0]

    def staging(self) -> BuildContext:
        """Where a model stays until it is sharded."""
        return (
            self
            if self.hardware.kind == "cpu"
            else BuildContext(Device(kind="cpu", name="", total_bytes=None))
        )

    def sharding(self, model: nn.Module, unit_bytes: int) -> contextlib.AbstractContextManager[Any]:
        """For code that brings a model to the device a unit at a time, keeping a shard of each."""
        return contextlib.nullcontext()

    def replicate(self, model: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(model)

    def host(self) -> contextlib.AbstractContextManager[Any]:
        """For code that builds tensors in RAM, to be moved to the device afterwards."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def outline(self) -> Iterator[None]:
        """Give large matrices empty placeholders, and leave the random generator as it was.

        Convolutions and small matrices are made, since many get their values from ``__init__``.
        """

        def to_placeholder(module: nn.Module, name: str, value: Any) -> Any:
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

        placeholders = register_module_parameter_registration_hook(to_placeholder)
        with placeholders, self.untracked(), torch.random.fork_rng(devices=[]):
            yield

    def untracked(self) -> contextlib.AbstractContextManager[Any]:
        return self.tracker.paused() if self.tracker else contextlib.nullcontext()

    def tracked(self) -> contextlib.AbstractContextManager[Any]:
        """Count tensors again within ``untracked``."""
        return self.tracker.resumed() if self.tracker else contextlib.nullcontext()

    def fetch_uncounted(self, tensor: torch.Tensor) -> torch.Tensor:
        """A weight on the device that a real load would not have put there."""
        fetched = self.fetch(tensor)
        if self.tracker:
            self.tracker.discharge(fetched)
        return fetched

    def fetch(self, tensor: torch.Tensor, *, weight: bool = True) -> torch.Tensor:
        """A weight or a buffer, on the device. A placeholder becomes random numbers."""
        if not tensor.is_meta:
            return self._noted(tensor.to(self.device))
        values = torch.zeros(tensor.shape, dtype=tensor.dtype, device=self.device)
        return values.normal_(0, _STANDARD_DEVIATION) if values.is_floating_point() else values

    def fill(self, model: Any) -> None:
        """Replace an outline's placeholders with weights that the model initialises itself."""
        if self.tracker:
            self.tracker.expect(sum(p.nbytes for p in model.parameters()))
        made: dict[nn.Parameter, nn.Parameter] = {}
        for module in model.modules():
            vars(module).pop("_is_hf_initialized", None)
            for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                if old.is_meta:
                    if old not in made:
                        values = torch.zeros(old.shape, dtype=old.dtype, device=self.device)
                        made[old] = nn.Parameter(values, old.requires_grad)
                    setattr(module, name, made[old])
        self.place(model)
        model.initialize_weights()

    def place(self, model: nn.Module) -> None:
        """``model.to(device)``."""
        model.to(self.device)
        for tensor in tensors_in_move_order(model):
            self._noted(tensor)

    def receive(self, make: Callable[[], Any]) -> Any:
        """The batch that ``make`` builds for the device."""
        with self.untracked() if self.engine == META else contextlib.nullcontext():
            batch = make()
        for tensor in tensors_in(compat.tree_leaves(batch)):
            self._noted(tensor)
        return batch

    def warm_up(self, size: int) -> None:
        """``caching_allocator_warmup`` in transformers' ``modeling_utils.py``: one large block."""
        if self.device.type in ("cuda", "xpu") and self.hardware.total_bytes:
            size = min(size, self.hardware.total_bytes - int(1.2 * 2**30))
            with self.untracked():
                torch.empty(max(size, 0), dtype=torch.uint8, device=self.device)

    def _noted(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.tracker:
            self.tracker.charge(tensor)
        return tensor


def tensors_in_move_order(module: nn.Module) -> Iterator[torch.Tensor]:
    """The order of ``Module.to``: children, then parameters, then buffers."""
    for child in module.children():
        yield from tensors_in_move_order(child)
    yield from map(compat.local_part, module.parameters(recurse=False))
    yield from module.buffers(recurse=False)
