"""Replace the Python functions of torch and its libraries that need the real device."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..._core import patches
from ..._core.device import Device
from ..._core.errors import Undecidable
from ..._core.hardware.chips import chip_of
from ..._ml import torch_compat as compat
from ..._ml.models.flash import flash_attention_by
from ..._ml.models.libraries import drop_quantization_tables
from ..._ml.tracing.operators import map_tensors
from .attention import fused_attention
from .optimizers import paging_patches, scaler_patches
from .tracer import Tracer

_META = torch.device("meta")


@contextlib.contextmanager
def device_patches(tracer: Tracer, *, compiles: bool) -> Iterator[None]:
    """Apply every patch for the tracer's device.

    dynamo would trace into a replaced method, so a run that ``compiles`` keeps torch's own.
    """
    replacements = _device_call_patches(tracer) | _accelerator_flag_patches(tracer)
    if not compiles:
        replacements |= _move_patches(tracer) | _literal_patches() | _expert_patches(tracer)
    with patches.patched(replacements), contextlib.ExitStack() as stack:
        flash = functools.partial(fused_attention, mask=None, backend="flash")
        stack.enter_context(flash_attention_by(flash, tracer.note))
        stack.callback(drop_quantization_tables)
        yield


def _move_patches(tracer: Tracer) -> dict[str, object]:
    """Return patches that move tensors to meta in place of a card, and read their values back."""
    to: Callable[..., torch.Tensor] = torch.Tensor.to
    module_to: Callable[..., torch.nn.Module] = torch.nn.Module.to
    to_list, to_numpy = torch.Tensor.tolist, torch.Tensor.numpy

    def move(self: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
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

    def move_module(self: torch.nn.Module, *args: object, **kwargs: object) -> torch.nn.Module:
        device, _ = compat.parse_to(*args, **kwargs)
        leaves_card = device is not None and device.type == "cpu" and not tracer.on_cpu
        if leaves_card and tracer.attribution.now()[0] != "load":
            raise Undecidable("the step moves a model to the CPU; use the device that it is on")
        return module_to(self, *args, **kwargs)

    def format_tensor(self: torch.Tensor, spec: str) -> str:
        return str(self) if self.dim() else format(self.item(), spec)

    return {
        "torch:nn.Module.to": move_module,
        "torch:nn.Module.cpu": lambda self: move_module(self, "cpu"),
        "torch:Tensor.to": move,
        "torch:Tensor.cuda": lambda self, *args, **kwargs: move(self, _META),
        "torch:Tensor.cpu": lambda self, **kwargs: move(self, "cpu", **kwargs),
        "torch:Tensor.pin_memory": lambda self, *args, **kwargs: self,
        "torch:Tensor.tolist": lambda self: to_list(read(self)),
        "torch:Tensor.numpy": lambda self, **kwargs: to_numpy(read(self), **kwargs),
        "torch:Tensor.__format__": format_tensor,
    }


def _literal_patches() -> dict[str, object]:
    """Return patches that build tensors from Python data on the host, to keep their values."""

    def through_host(make: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        def build(
            data: object,
            *args: object,
            device: torch.device | str | int | None = None,
            **kwargs: object,
        ) -> torch.Tensor:
            if isinstance(data, torch.Tensor):
                return make(data, *args, **kwargs).to(device)
            requires_grad = bool(kwargs.pop("requires_grad", False))
            tensor = make(map_tensors(_literal, data), *args, device="cpu", **kwargs)
            if device is None:
                device = torch.empty(0).device  # the default device
            return tensor.to(device).requires_grad_(requires_grad)

        return build

    with _META:
        torch.empty(0)  # torch lists its factories on first use, and must find its own there
    tensor = through_host(torch.tensor)

    def new_tensor(self: torch.Tensor, data: object, **kwargs: object) -> torch.Tensor:
        return tensor(data, **{"dtype": self.dtype, "device": self.device, **kwargs})

    return {
        # This method only warns, but indexes with a list, whose values cannot be followed.
        "transformers:PreTrainedModel.warn_if_padding_and_no_attention_mask": lambda *args: None,
        "torch:tensor": tensor,
        "torch:as_tensor": through_host(torch.as_tensor),
        "torch:Tensor.new_tensor": new_tensor,
    }


def _literal(tensor: torch.Tensor) -> object:
    return tensor.tolist() if tensor.is_meta else tensor


def _accelerator_flag_patches(tracer: Tracer) -> dict[str, object]:
    """Return patches that show transformers the target's accelerator, not this machine's.

    It picks attention kernels and masks by these flags.
    """
    if tracer.on_cpu:
        return {}
    flags = [target for target in patches.declarations() if ":_is_torch_" in target]
    own = f"_is_torch_{tracer.hardware.kind}_available"
    return {target: target.endswith(own) for target in flags}


def _expert_patches(tracer: Tracer) -> dict[str, object]:
    """Return patches that pick the experts' kernel for the target card.

    transformers' ``integrations/moe.py`` picks it by the weights' device, which here is meta.
    """
    moe = sys.modules.get("transformers.integrations.moe")
    if moe is None or not tracer.cuda_rules:
        return {}
    strategies = {"meta": lambda device: tracer.choose(_bandwidth_and_native_grouped_mm)}
    return {
        f"{moe.__name__}:_can_use_grouped_mm": lambda *args: tracer.choose(_has_grouped_mm),
        f"{moe.__name__}:_DEVICE_STRATEGIES": getattr(moe, "_DEVICE_STRATEGIES", {}) | strategies,
    }


def _has_grouped_mm(device: Device) -> bool:
    return chip_of(device).capability >= (8, 0)


def _bandwidth_and_native_grouped_mm(device: Device) -> tuple[float, bool]:
    chip = chip_of(device)
    return chip.gigabytes_per_second * 1e9, device.kind == "cuda" and chip.capability[0] in (9, 10)


def _capability(device: Device) -> tuple[int, int] | None:
    return device.compute_capability


def _device_call_patches(tracer: Tracer) -> dict[str, object]:
    """Return patches for optimizers, gradient scalers, ``torch.cuda`` and int8 on a CPU."""

    def nothing(*args: object, **kwargs: object) -> None:
        return None

    replacements = scaler_patches(tracer)
    replacements["torch.optim.optimizer:_get_fused_kernels_supported_devices"] = lambda: ["meta"]
    if not tracer.on_cpu:  # a CPU runs optimizers one tensor at a time, unless they are fused
        for module in ("torch.optim.optimizer", "torch.utils._foreach_utils"):
            replacements[f"{module}:_get_foreach_kernels_supported_devices"] = lambda: ["meta"]
        return (
            replacements
            | paging_patches(tracer)
            | {
                "torch:cuda._lazy_init": nothing,
                "torch:cuda.synchronize": nothing,
                "torch:cuda.reset_peak_memory_stats": nothing,
                "torch:cuda.empty_cache": tracer.empty_cache,
                "torch:cuda.is_bf16_supported": lambda *args, **kwargs: True,
                "torch:cuda.get_device_capability": lambda *args: tracer.choose(_capability),
            }
        )
    functions = sys.modules.get("bitsandbytes.autograd._functions")
    if functions is not None:  # bitsandbytes' matmul trains in floating point on a CPU
        integer = functions.MatMul8bitLt.apply

        def int8_product(*args: Any) -> object:
            state = args[-1]  # bitsandbytes' MatmulLtState
            if state.is_training:
                return functions.MatMul8bitFp.apply(*args)
            return integer(*args)

        replacements[f"{functions.__name__}:MatMul8bitLt.apply"] = int8_product
    return replacements
