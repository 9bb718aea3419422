"""Building a model on a simulated device."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch import nn

from ..._core.errors import Undecidable
from ..._core.trace import WARMUP
from .. import private
from ..build import outline
from ..config import load_config, stored_quantization
from ..quantize import quantize
from ..site import Site, tensors_in_move_order
from .tracer import Tracer


class SimulatedSite(Site):
    """Host tensors are meta tensors too, and moving one to the device only starts to count it."""

    simulated = True
    tracker: Tracer

    def __init__(self, tracer: Tracer) -> None:
        super().__init__(tracer.hardware, tracer)
        self.device = torch.device("meta")

    def staging(self) -> Site:
        return self if self.tracker.on_cpu else _Host(self.tracker)

    @contextlib.contextmanager
    def sharding(self, model: nn.Module, unit_bytes: int) -> Iterator[None]:
        with contextlib.nullcontext() if self.tracker.on_cpu else self.untracked():
            yield
        if not self.tracker.on_cpu:
            self.place(model)
            self.tracker.free(self.tracker.scratch(unit_bytes))

    def replicate(self, model: nn.Module) -> nn.Module:
        """The buckets are DDP's own. Reducing them allocates nothing, so it is left out."""

        def reduced(state, bucket):  # type: ignore[no-untyped-def] # DDP refuses postponed annotations
            future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
            future.set_result(bucket.buffer())
            return future

        replica = nn.parallel.DistributedDataParallel(model)
        replica.register_comm_hook(None, reduced)
        return replica

    @contextlib.contextmanager
    def host(self) -> Iterator[None]:
        """A CPU is its own host, so what is built there counts at once."""
        counting = contextlib.nullcontext() if self.tracker.on_cpu else self.untracked()
        loader = mock.patch.object(
            transformers.PreTrainedModel, "from_pretrained", classmethod(self._loader())
        )
        with counting, self.device, loader:
            yield

    @contextlib.contextmanager
    def outline(self) -> Iterator[None]:
        with self.untracked(), self.device:
            yield

    def fetch(self, tensor: torch.Tensor, *, weight: bool = True) -> torch.Tensor:
        tensor = tensor.to(self.device)
        if weight:
            self.tracker.values.forget(private.storage_id(tensor))
        return self._noted(tensor)

    def fill(self, model: Any) -> None:
        """An outline is all that a simulation needs."""

    def place(self, model: nn.Module) -> None:
        if not all(tensor.is_meta for tensor in tensors_in_move_order(model)):
            with self.untracked():
                model.to(self.device)
        buffers = set(model.buffers())
        for tensor in tensors_in_move_order(model):
            self.fetch(tensor, weight=tensor not in buffers)

    def warm_up(self, size: int) -> None:
        if self.hardware.kind in ("cuda", "rocm", "xpu"):
            self.tracker.free(self.tracker.scratch(size, WARMUP))

    def _loader(self) -> Callable[..., nn.Module]:
        """``from_pretrained`` for model functions: it reads the config and fetches no weights."""

        def from_pretrained(cls: Any, source: Any, *args: Any, **options: Any) -> nn.Module:
            config = copy.deepcopy(options.pop("config", None)) or load_config(str(source))
            if cls.config_class is not None and not isinstance(config, cls.config_class):
                config = cls.config_class.from_pretrained(source)
            settings, stored = options.pop("quantization_config", None), stored_quantization(config)
            if stored.get("quant_method") == "bitsandbytes":
                settings = transformers.BitsAndBytesConfig.from_dict(stored)
            if (settings or stored) and not isinstance(settings, transformers.BitsAndBytesConfig):
                raise Undecidable("only bitsandbytes quantization is modelled")
            dtype = options.pop("dtype", None) or options.pop("torch_dtype", None)
            if dtype in (None, "auto"):
                older = dtype is None and not settings and transformers.__version__.startswith("4.")
                dtype = torch.float32 if older else config.dtype or torch.float32
            attention = options.pop("attn_implementation", None)
            for name, value in options.items():
                if hasattr(config, name):
                    setattr(config, name, value)
            dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
            model = outline(cls, config, dtype, attention, self)
            if settings:
                with self.tracker.resumed():
                    quantize(model, settings, self, stored=bool(stored))
            elif options.get("device_map") not in (None, "cpu"):
                with self.tracker.resumed():
                    self.warm_up(sum(parameter.nbytes for parameter in model.parameters()))
                    self.place(model)
            return model.eval()

        return from_pretrained


class _Host(SimulatedSite):
    """The RAM beside a simulated card, where nothing counts."""

    def _noted(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def place(self, model: nn.Module) -> None:
        with self.untracked():
            super().place(model)
