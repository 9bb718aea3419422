"""Moving a model to the device quantized, as ``from_pretrained`` would, from any weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..._core.fields import TORCH_DTYPES
from ..._core.workload import Workload, splits
from ..checkpoints.packing import Packing
from .context import STAND_IN, BuildContext
from .libraries import require
from .precision import keep_in_fp32

if TYPE_CHECKING:
    from bitsandbytes.nn import Int8Params, Linear4bit, Linear8bitLt, Params4bit

_SHARE_FOR_WEIGHTS = 0.9  # of a card, by adjust_max_memory in transformers' bitsandbytes quantizers


def quantization_config(workload: Workload) -> transformers.BitsAndBytesConfig:
    """Return the bitsandbytes settings, or raise ``Unsupported`` if a package is missing."""
    for package in ("bitsandbytes", "accelerate"):
        require(package, workload.precision)
    if workload.precision == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    compute_dtype = getattr(torch, TORCH_DTYPES[workload.compute_dtype])
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=workload.precision,
        bnb_4bit_compute_dtype=compute_dtype,
        bnb_4bit_use_double_quant=workload.double_quant,
        # FSDP shards floating-point tensors only. See "FSDP-QLoRA" in bitsandbytes' manual.
        bnb_4bit_quant_storage=compute_dtype if splits(workload, "fsdp") else torch.uint8,
    )


def quantize(
    model: nn.Module,
    settings: transformers.BitsAndBytesConfig,
    context: BuildContext,
    *,
    stored: bool = False,
) -> None:
    """Move ``model`` to the device, with its linear layers quantized by bitsandbytes on the way.

    ``stored`` says that the checkpoint is quantized already, so no dense copy reaches the device.
    """
    bnb = require("bitsandbytes", "quantization")
    transposed = {name for name, layer in model.named_modules() if isinstance(layer, Conv1D)}
    dense = dict(model.named_parameters(remove_duplicate=False))
    with context.untracked():
        finish = _replace_layers(model, settings)
    quantized = {
        f"{name}.weight"
        for name, module in model.named_modules()
        if isinstance(module, bnb.nn.Linear4bit | bnb.nn.Linear8bitLt)
    }
    per_byte = 2 if settings.load_in_4bit else 1

    def convert(name: str, layer: Linear4bit | Linear8bitLt, weight: torch.Tensor) -> None:
        flipped = name.removesuffix(".weight") in transposed
        layer.weight = _quantize_weight(layer, weight, flipped, context, stored)

    sizes = {name: dense[name].numel() // per_byte for name in quantized}
    context.plan_cards(model, sizes, _SHARE_FOR_WEIGHTS)
    _load(model, dense, sizes, convert, context)
    finish()


def quantize_later(
    model: nn.Module, settings: transformers.BitsAndBytesConfig, context: BuildContext
) -> Callable[[list[nn.Module]], None]:
    """Give a model on the host 4-bit layers that still hold dense weights.

    Return a function that moves some of them to the device and quantizes them, so that a card
    never has to hold a whole model that is to be sharded.
    """
    bnb = require("bitsandbytes", "quantization")
    old = dict(model.named_modules())
    with context.untracked():
        finish = _replace_layers(model, settings)
    transposed: dict[nn.Module, bool] = {}
    for name, layer in model.named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            transposed[layer] = isinstance(old[name], Conv1D)
            layer.weight = bnb.nn.Params4bit(old[name].weight.data, **_four_bit_options(layer))
            layer.bias = old[name].bias
    finish()

    def convert(modules: list[nn.Module]) -> None:
        layers: list[Linear4bit] = [module for module in modules if module in transposed]
        for layer in layers:
            layer.weight = _quantize_weight(
                layer, layer.weight.data, transposed[layer], context, stored=False
            )

    return convert


def load_packed(
    model: nn.Module, packing: Packing, dtype: torch.dtype, context: BuildContext
) -> None:
    """Move ``model`` to the device, with the bytes that a checkpoint's packed weights take.

    Its layers stay dense, and compute in ``dtype`` with stand-ins that take no memory.
    """
    outlines: dict[str, torch.Tensor] = {}

    def convert(name: str, layer: nn.Module, weight: torch.Tensor) -> None:
        leaf, outlines[name] = name.rpartition(".")[2], weight
        for number, size in enumerate(packing.sizes[name]):
            with context.untracked():
                packed = torch.empty(size, dtype=torch.uint8, device="meta")
            layer.register_buffer(
                f"{leaf}_packed_{number}", context.fetch(packed), persistent=False
            )
        if not packing.unpacks:
            with context.outline():
                cast = weight.to(dtype)
            stand_in = context.stand_in(cast)
            setattr(layer, leaf, nn.Parameter(stand_in, requires_grad=False))
            vars(getattr(layer, leaf))[STAND_IN] = stand_in

    sizes = {name: sum(parts) for name, parts in packing.sizes.items()}
    context.plan_cards(model, sizes)
    _load(model, dict(model.named_parameters(remove_duplicate=False)), sizes, convert, context)
    for name in packing.sizes if packing.unpacks else ():
        layer = model.get_submodule(name.removesuffix(".weight"))
        with context.on_card(context.card_of(name)):
            layer.weight = nn.Parameter(context.fetch(outlines.pop(name)))
        del layer.weight_packed_0


def _load(
    model: nn.Module,
    dense: dict[str, nn.Parameter],
    packed_sizes: Mapping[str, int],
    convert: Callable[[str, nn.Module, torch.Tensor], None],
    context: BuildContext,
) -> None:
    """Move the ``dense`` parameters to the device, and have those with a packed size converted.

    This follows ``convert_and_load_state_dict_in_model`` in transformers: one block the size of
    the model warms the allocator, then tensors arrive one at a time in the order of their names.
    """
    unique = {id(weight): name for name, weight in dense.items()}.values()
    sizes = {name: packed_sizes.get(name, dense[name].nbytes) for name in unique}
    for card in dict.fromkeys(map(context.card_of, sizes)):
        with context.on_card(card):
            context.warm_up({n: size for n, size in sizes.items() if context.card_of(n) == card})
    buffers = [name for name, _ in model.named_buffers(remove_duplicate=False)]
    moved: dict[nn.Parameter, nn.Parameter] = {}
    for name in (*sorted(dense, key=_natural_order), *buffers):
        path, _, leaf = name.rpartition(".")
        owner, weight = model.get_submodule(path), dense.pop(name, None)
        with context.on_card(context.card_of(name)):
            if weight is None:
                setattr(owner, leaf, context.fetch(getattr(owner, leaf), weight=False))
            elif name in packed_sizes:
                convert(name, owner, weight.data)
            else:
                if weight not in moved:
                    moved[weight] = nn.Parameter(context.fetch(weight.data), weight.requires_grad)
                setattr(owner, leaf, moved[weight])


def _replace_layers(
    model: nn.Module, settings: transformers.BitsAndBytesConfig
) -> Callable[[], object]:
    """Swap in empty bitsandbytes layers, and return a function to call once they are filled."""
    if isinstance(model, transformers.PreTrainedModel):
        quantizer = transformers.quantizers.AutoHfQuantizer.from_config(
            settings, pre_quantized=False
        )
        kept = list(getattr(model, "_keep_in_fp32_modules", None) or ())
        if getattr(quantizer, "use_keep_in_fp32_modules", False):  # transformers 4
            keep_in_fp32(model, kept)
        quantizer.preprocess_model(model=model, device_map=None, keep_in_fp32_modules=kept)
        model.hf_quantizer = quantizer
        return lambda: quantizer.postprocess_model(model)
    transformers.integrations.replace_with_bnb_linear(
        model, modules_to_not_convert=[], quantization_config=settings
    )
    flag = "is_loaded_in_4bit" if settings.load_in_4bit else "is_loaded_in_8bit"
    return lambda: setattr(model, flag, True)


def _quantize_weight(
    layer: Linear4bit | Linear8bitLt,
    weight: torch.Tensor,
    transposed: bool,
    context: BuildContext,
    stored: bool,
) -> Params4bit | Int8Params:
    """Return ``weight`` quantized for ``layer``, on the device.

    This follows ``Bnb4bitQuantize`` and ``Bnb8bitQuantize`` in transformers.
    """
    bnb = require("bitsandbytes", "quantization")
    values = context.fetch_uncounted(weight) if stored else context.fetch(weight)
    matrix = (values.T if transposed else values).contiguous()
    if isinstance(layer, bnb.nn.Linear8bitLt):
        rows, scales, _ = bnb.functional.int8_vectorwise_quant(
            matrix.to(torch.float16, copy=not stored)
        )
        return bnb.nn.Int8Params(rows, requires_grad=False, CB=rows, SCB=scales)
    options = _four_bit_options(layer)
    packed, layer.quant_state = bnb.functional.quantize_4bit(matrix, **options)
    return bnb.nn.Params4bit(
        packed, quant_state=layer.quant_state, module=layer, bnb_quantized=True, **options
    )


def _four_bit_options(layer: Linear4bit) -> dict[str, object]:
    names = ("blocksize", "compress_statistics", "quant_type", "quant_storage")
    return {name: getattr(layer.weight, name) for name in names}


def _natural_order(name: str) -> list[tuple[int, int, str]]:
    return [(0, int(part), "") if part.isdigit() else (1, 0, part) for part in name.split(".")]
