"""Python functions of torch and its libraries that would notice that the device is not there."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers
import transformers.integrations.sdpa_attention
import transformers.masking_utils

from .. import _torch_compat as compat
from .._core.device import Device
from .._core.errors import Undecidable
from .._hardware.chips import chip_of
from .._models.flash import flash_attention_by
from .._models.libraries import drop_quantization_tables
from .._tracing.operators import map_tensors
from .attention import fused_attention
from .tracer import Tracer

_META = torch.device("meta")

Patch = tuple[Any, str, Any]


@contextlib.contextmanager
def stand_ins(tracer: Tracer, *, compiles: bool) -> Iterator[None]:
    """dynamo would trace into a replaced method, so a run that compiles keeps torch's own."""
    patches = [*_device_calls(tracer), *_host_flags(tracer)]
    if not compiles:
        patches += [*_moves(tracer), *_literals(), *_experts(tracer)]
    with contextlib.ExitStack() as stack:
        for owner, name, replacement in patches:
            stack.enter_context(mock.patch.object(owner, name, replacement))
        flash = functools.partial(fused_attention, mask=None, backend="flash")
        stack.enter_context(flash_attention_by(flash, tracer.note))
        stack.callback(drop_quantization_tables)
        yield


def _moves(tracer: Tracer) -> list[Patch]:
    """Whatever goes to an accelerator goes to the meta device, and values can be read back."""
    to, to_list, to_numpy = torch.Tensor.to, torch.Tensor.tolist, torch.Tensor.numpy

    def move(self: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        if len(args) == 1 and not kwargs and isinstance(args[0], torch.dtype):
            return to(self, args[0])
        copy = kwargs.pop("copy", False)
        device, dtype = compat.parse_to(*args, **kwargs)
        if device is not None and (device.type != "cpu" or (tracer.on_cpu and self.is_meta)):
            device = _META
        options = {"memory_format": kwargs["memory_format"]} if "memory_format" in kwargs else {}
        moved = to(self, device, dtype, copy=copy, **options)
        if device == _META and not tracer.is_paused:
            tracer.charge(moved)  # a large host tensor is on the meta device already
        return moved

    def read(self: torch.Tensor) -> torch.Tensor:
        with compat.outside_modes():
            return tracer.values.demand(self) if self.is_meta else self

    def move_module(self: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        device, _ = compat.parse_to(*args, **kwargs)
        leaves = device is not None and device.type == "cpu" and not tracer.on_cpu
        if leaves and tracer.attribution.now()[0] != "load":
            raise Undecidable("the step moves a model to the CPU; use the device that it is on")
        return module_to(self, *args, **kwargs)

    module_to = torch.nn.Module.to
    return [
        (torch.nn.Module, "to", move_module),
        (torch.nn.Module, "cpu", lambda self: move_module(self, "cpu")),
        (torch.Tensor, "to", move),
        (torch.Tensor, "cuda", lambda self, *args, **kwargs: move(self, _META)),
        (torch.Tensor, "cpu", lambda self, **kwargs: move(self, "cpu", **kwargs)),
        (torch.Tensor, "pin_memory", lambda self, *args, **kwargs: self),
        (torch.Tensor, "tolist", lambda self: to_list(read(self))),
        (torch.Tensor, "numpy", lambda self, **kwargs: to_numpy(read(self), **kwargs)),
        (
            torch.Tensor,
            "__format__",
            lambda self, spec: str(self) if self.dim() else format(self.item(), spec),
        ),
    ]


def _literals() -> list[Patch]:
    """Tensors made from Python data are built on the host, so that they keep their values."""

    def through_host(make: Any) -> Any:
        def build(data: Any, *args: Any, device: Any = None, **kwargs: Any) -> Any:
            if isinstance(data, torch.Tensor):
                return make(data, *args, **kwargs).to(device)
            learns = kwargs.pop("requires_grad", False)
            tensor = make(map_tensors(_literal, data), *args, device="cpu", **kwargs)
            return tensor.to(torch.empty(0).device if device is None else device).requires_grad_(
                learns
            )

        return build

    with _META:
        torch.empty(0)  # torch lists its factories on first use, and must find its own there
    tensor = through_host(torch.tensor)

    def new_tensor(self: torch.Tensor, data: Any, **kwargs: Any) -> Any:
        return tensor(data, **{"dtype": self.dtype, "device": self.device, **kwargs})

    return [
        # It only warns, and indexes with a list, which cannot be given values.
        (transformers.PreTrainedModel, "warn_if_padding_and_no_attention_mask", lambda *args: None),
        (torch, "tensor", tensor),
        (torch, "as_tensor", through_host(torch.as_tensor)),
        (torch.Tensor, "new_tensor", new_tensor),
    ]


def _literal(tensor: torch.Tensor) -> Any:
    return tensor.tolist() if tensor.is_meta else tensor


def _host_flags(tracer: Tracer) -> list[Patch]:
    """transformers picks attention and masks by the accelerators of the machine that it is on."""
    if tracer.on_cpu:
        return []
    modules = (transformers.integrations.sdpa_attention, transformers.masking_utils)
    flags = {f"_is_torch_{kind}_available": kind for kind in ("mps", "xpu", "npu")}
    return [
        (module, flag, kind == tracer.hardware.kind)
        for module in modules
        for flag, kind in flags.items()
        if hasattr(module, flag)
    ]


def _experts(tracer: Tracer) -> list[Patch]:
    """transformers' ``integrations/moe.py`` picks the experts' kernel by the weights' device."""
    moe = sys.modules.get("transformers.integrations.moe")
    if moe is None or not tracer.cuda_rules:
        return []
    patches: list[Patch] = []
    if hasattr(moe, "_can_use_grouped_mm"):
        patches.append((moe, "_can_use_grouped_mm", lambda *args: tracer.choose(_has_grouped_mm)))
    if hasattr(moe, "_DEVICE_STRATEGIES"):
        strategies = {"meta": lambda device: tracer.choose(_bandwidth_and_native_grouped_mm)}
        patches.append((moe, "_DEVICE_STRATEGIES", {**moe._DEVICE_STRATEGIES, **strategies}))
    return patches


def _has_grouped_mm(device: Device) -> bool:
    return chip_of(device).capability >= (8, 0)


def _bandwidth_and_native_grouped_mm(device: Device) -> tuple[float, bool]:
    chip = chip_of(device)
    return chip.gigabytes_per_second * 1e9, device.kind == "cuda" and chip.capability[0] in (9, 10)


def _capability(device: Device) -> tuple[int, int] | None:
    return device.compute_capability


def _device_calls(tracer: Tracer) -> list[Patch]:
    scaler = torch.amp.GradScaler.__init__

    def nothing(*args: Any, **kwargs: Any) -> None:
        return None

    # A CPU runs optimizers one tensor at a time, unless asked for a fused kernel.
    patches: list[Patch] = [
        (owner, name, lambda: ["meta"])
        for owner, name in compat.FOREACH_DEVICE_LISTS
        if not tracer.on_cpu or "fused" in name
    ]
    # A scaler adds no memory, and would skip steps on values that do not exist.
    patches.append(
        (torch.amp.GradScaler, "__init__", lambda self, *a, **k: scaler(self, enabled=False))
    )
    if not tracer.on_cpu:
        return [
            *patches,
            (*compat.CUDA_INITIALISER, nothing),
            (torch.cuda, "synchronize", nothing),
            (torch.cuda, "reset_peak_memory_stats", nothing),
            (torch.cuda, "empty_cache", tracer.empty_cache),
            (torch.cuda, "is_bf16_supported", lambda *args, **kwargs: True),
            (torch.cuda, "get_device_capability", lambda *args: tracer.choose(_capability)),
        ]
    functions = sys.modules.get("bitsandbytes.autograd._functions")
    if functions is not None:  # bitsandbytes' matmul trains in floating point on a CPU
        integer = functions.MatMul8bitLt.apply

        def int8_product(*args: Any) -> Any:
            return (functions.MatMul8bitFp.apply if args[-1].is_training else integer)(*args)

        patches.append((functions.MatMul8bitLt, "apply", int8_product))
    return patches
