"""The tensors that a quantized checkpoint's weights are packed into, once they are loaded.

bitsandbytes quantizes its own layers instead, in ``models/quantize.py``.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import ceil
from typing import Any

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import AutoHfQuantizer, HfQuantizer

from ..._core.device import Device
from ..._core.errors import InvalidInput, Undecidable, Unsupported
from ..._core.units import format_size
from .. import torch_compat as compat

Settings = Mapping[str, Any]
"""A config's ``quantization_config``, whose keys differ with the method."""
_Sizes = Iterator[tuple[str, list[int]]]
_MXFP4_BLOCK = 32


@dataclass(frozen=True)
class Packing:
    """How a checkpoint's weights are held on one device. ``packing_of`` makes it."""

    sizes: Mapping[str, list[int]]
    """For each packed parameter, the bytes of its packed values and then of its scales."""
    note: str
    unpacks: bool = False
    """The first forward pass replaces the packed values with dense ones."""


def packing_of(
    model: nn.Module, settings: Settings, choose: Callable[[Callable[[Device], bool]], bool]
) -> Packing:
    """Return how transformers loads a model's quantized weights.

    ``choose`` applies a rule to the target device. Raise ``Undecidable`` for a method that is not
    modelled, and ``Unsupported`` if transformers refuses the device.
    """
    method = str(settings.get("quant_method", "an unknown method"))
    kept = (
        f"the {method} weights are counted packed, without what their kernels take while they run"
    )
    if method in ("awq", "gptq"):
        sizes = dict(_awq(model, settings) if method == "awq" else _gptq(model, settings))
        return Packing(sizes, f"{kept}; loading them needs gptqmodel")
    if method in ("fp8", "mxfp8"):
        if choose(_has_fp8) and not settings.get("dequantize"):
            return Packing(dict(_fp8(model, settings)), kept)
        if not hasattr(transformers.FineGrainedFP8Config(), "dequantize"):
            raise Unsupported("this transformers loads FP8 only from compute capability 8.9 on")
        return Packing({}, "transformers dequantizes FP8 weights below compute capability 8.9")
    if method == "mxfp4":
        sizes = dict(_mxfp4(model, settings))
        if cause := _why_no_mxfp4(settings, choose(_has_mxfp4)):
            packed = format_size(sum(map(sum, sizes.values())))
            return Packing({}, f"transformers dequantizes {packed} of MXFP4 weights {cause}")
        return Packing(sizes, kept)
    if method == "compressed-tensors":
        if settings.get("use_optimized_inference") and choose(_has_fp8):
            return Packing(dict(_compressed(model, settings)), kept)
        note = (
            "compressed-tensors unpacks every weight at the first forward pass, so they count dense"
        )
        dense = settings.get("dequantize") or settings.get("run_compressed") is False
        return Packing({} if dense else dict(_compressed(model, settings)), note, unpacks=True)
    raise Undecidable(f"the checkpoint is quantized with {method}, which is not modelled")


def refuse_to_quantize_again(settings: Settings, asked: bool) -> None:
    """Raise ``InvalidInput`` if bitsandbytes is asked for: see ``merge_quantization_configs``."""
    if asked:
        raise InvalidInput(
            f"the checkpoint is quantized with {settings.get('quant_method')} already, and "
            "transformers does not quantize it again; leave precision out"
        )


def _has_fp8(device: Device) -> bool:
    """Mirror ``FineGrainedFP8HfQuantizer.validate_environment``."""
    return device.kind in ("xpu", "rocm") or (device.compute_capability or (0, 0)) >= (8, 9)


def _has_mxfp4(device: Device) -> bool:
    """Mirror ``Mxfp4HfQuantizer.validate_environment``."""
    return device.kind in ("xpu", "rocm") or (device.compute_capability or (0, 0)) >= (7, 5)


def _why_no_mxfp4(settings: Settings, device_can: bool) -> str | None:
    if settings.get("dequantize"):
        return "as the config asks"
    if not device_can:
        return "below compute capability 7.5"
    utils = transformers.utils
    if not (utils.is_kernels_available() and utils.is_triton_available("3.4.0")):
        return "unless the kernels package and Triton are installed"
    return None


def _converted(
    model: nn.Module, skipped: Iterable[str] | None, *, adds_defaults: bool = False
) -> Iterator[tuple[str, nn.Module]]:
    """Yield the modules that ``should_convert_module`` in transformers lets a quantizer replace."""
    in_fp32 = list(getattr(model, "_keep_in_fp32_modules", None) or ())
    named = None if skipped is None else list(skipped)
    keys = HfQuantizer.get_modules_to_not_convert(model, named, in_fp32, adds_defaults)
    for name, module in model.named_modules():
        if not any(
            re.match(rf"(?:{key})((?<=\.)|\.|$)", name) or name.endswith(key) for key in keys
        ):
            yield name, module


def _grouped(inputs: int, outputs: int, settings: Settings) -> list[int]:
    """Return the bytes of gptqmodel's ``qweight``, ``qzeros`` and ``scales``."""
    bits, size = settings.get("bits", 4), settings.get("group_size", 128)
    groups = ceil(inputs / size) if size > 0 else 1
    return [inputs * outputs * bits // 8, groups * outputs * bits // 8, groups * outputs * 2]


def _awq(model: nn.Module, settings: Settings) -> _Sizes:
    """Mirror ``replace_with_awq_linear``."""
    for name, layer in _converted(
        model, settings.get("modules_to_not_convert"), adds_defaults=True
    ):
        if isinstance(layer, nn.Linear):
            yield f"{name}.weight", _grouped(layer.in_features, layer.out_features, settings)


def _gptq(model: nn.Module, settings: Settings) -> _Sizes:
    """Mirror ``GPTQQuantizer.convert_model`` in optimum: the layers of the decoder's blocks."""
    decoder = getattr(model, "get_decoder", lambda: model)()
    lists = (module for module in decoder.modules() if isinstance(module, nn.ModuleList))
    inside = set(next(lists, nn.ModuleList()).modules())
    only = tuple(n for group in settings.get("modules_in_block_to_quantize") or () for n in group)
    dynamic = settings.get("dynamic") or {}
    for name, layer in model.named_modules():
        if layer in inside and isinstance(layer, nn.Linear | Conv1D) and name.endswith(only or ""):
            # gptqmodel's dynamic_get: the first pattern that matches holds, and "-:" leaves out.
            rule = next((r for r in dynamic if re.match(re.sub("^[-+]:", "", r), name)), "")
            if not rule.startswith("-:"):
                outputs, inputs = layer.weight.shape[:: -1 if isinstance(layer, Conv1D) else 1]
                own = {**settings, **dynamic.get(rule, {})}
                yield f"{name}.weight", [*_grouped(inputs, outputs, own), 4 * inputs]  # and g_idx


def _fp8(model: nn.Module, settings: Settings) -> _Sizes:
    """Return the sizes that transformers' own quantizer gives a copy of the model on ``meta``."""
    quantizer = AutoHfQuantizer.from_config(dict(settings), pre_quantized=True)
    with compat.outside_modes(), torch.device("meta"):
        packed = type(model)(copy.deepcopy(model.config))
        quantizer._process_model_before_weight_loading(packed)
    tensors = dict(packed.named_parameters()) | dict(packed.named_buffers())
    for name, _ in model.named_parameters():
        if name in tensors and tensors[name].itemsize == 1:
            scales = [each for key, each in tensors.items() if key.startswith(f"{name}_scale")]
            yield name, [tensors[name].nbytes, *(each.nbytes for each in scales)]


def _mxfp4(model: nn.Module, settings: Settings) -> _Sizes:
    """Mirror ``replace_with_mxfp4_linear``: half a byte for each of the experts' weights."""
    for name, module in _converted(model, settings.get("modules_to_not_convert")):
        if type(module).__name__ == "GptOssExperts":
            for leaf in ("gate_up_proj", "down_proj"):
                count = module.get_parameter(leaf).numel()
                yield f"{name}.{leaf}", [count // 2, count // _MXFP4_BLOCK]


def _compressed(model: nn.Module, settings: Settings) -> _Sizes:
    """Mirror ``apply_quantization_config`` in compressed-tensors, and its compressors' layouts."""
    groups = [group for group in settings.get("config_groups", {}).values() if group.get("weights")]
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Linear) or _is_match(name, layer, settings.get("ignore") or ()):
            continue
        if group := next((g for g in groups if _is_match(name, layer, g["targets"])), None):
            scheme, (rows, columns) = group["weights"], layer.weight.shape
            block = scheme.get("block_structure") or (1, max(scheme.get("group_size") or 0, 0))
            scales = ceil(rows / block[0]) * ceil(columns / (block[1] or columns))
            scales = 1 if scheme.get("strategy") == "tensor" else scales
            packs = "pack" in (group.get("format") or settings.get("format") or "")
            bits = scheme.get("num_bits", 8) if packs else 8
            zeros = [] if scheme.get("symmetric", True) else [scales * bits // 8]
            scale_bytes = 1 if (scheme.get("type"), bits) == ("float", 4) else layer.weight.itemsize
            yield f"{name}.weight", [rows * columns * bits // 8, scales * scale_bytes, *zeros]


def _is_match(name: str, module: nn.Module, targets: Iterable[str]) -> bool:
    """Mirror ``is_match`` in compressed-tensors: a path, a class name, or ``re:`` and a pattern."""
    names = {name, *(base.__name__ for base in type(module).__mro__)}
    return any(re.match(t[3:], name) if t.startswith("re:") else t in names for t in targets)
