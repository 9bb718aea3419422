"""A ``from_pretrained`` for simulations, which reads the config and fetches no weights."""

from __future__ import annotations

import contextlib
import copy
from typing import Any

import torch
import transformers
from torch import nn

from ..._core import patches
from ..._core.errors import Undecidable
from ..checkpoints.config import generation_config, load_config, stored_quantization
from ..checkpoints.packing import packing_of, refuse_to_quantize_again
from .context import BuildContext
from .outline import outline
from .quantize import load_packed, quantize


def loading_no_weights(context: BuildContext) -> contextlib.AbstractContextManager[object]:
    """Replace ``from_pretrained`` with one that builds the model's outline on ``context``."""

    def from_pretrained(
        cls: type[transformers.PreTrainedModel], /, source: object, *args: object, **options: Any
    ) -> nn.Module:
        config = copy.deepcopy(options.pop("config", None)) or load_config(str(source))
        if cls.config_class is not None and not isinstance(config, cls.config_class):
            config = cls.config_class.from_pretrained(source)
        settings, stored = options.pop("quantization_config", None), stored_quantization(config)
        if stored.get("quant_method") == "bitsandbytes":
            settings = transformers.BitsAndBytesConfig.from_dict(stored)
        elif stored:
            refuse_to_quantize_again(stored, isinstance(settings, transformers.BitsAndBytesConfig))
            stored |= settings.to_dict() if getattr(settings, "dequantize", False) else {}
            settings = None
        if settings and not isinstance(settings, transformers.BitsAndBytesConfig):
            raise Undecidable("quantizing as a model loads is modelled only for bitsandbytes")
        dtype = options.pop("dtype", None) or options.pop("torch_dtype", None)
        if dtype in (None, "auto"):
            if (
                dtype is None
                and not (settings or stored)
                and transformers.__version__.startswith("4.")
            ):
                dtype = torch.float32  # transformers 4 ignores the stored dtype unless asked
            else:
                dtype = config.dtype or (torch.bfloat16 if stored else torch.float32)
        attention = options.pop("attn_implementation", None)
        for name, value in options.items():
            if hasattr(config, name):
                setattr(config, name, value)
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        model: transformers.PreTrainedModel = outline(cls, config, dtype, attention, context)
        if model.can_generate() and source is not None:
            with contextlib.suppress(Undecidable):
                model.generation_config = generation_config(str(source), model.generation_config)
        if stored and not settings:
            with context.tracked():
                load_packed(model, packing_of(model, stored, context.choose), dtype, context)
        elif settings:
            with context.tracked():
                quantize(model, settings, context, stored=bool(stored))
        elif options.get("device_map") not in (None, "cpu"):
            with context.tracked():
                context.warm_up({name: p.nbytes for name, p in model.named_parameters()})
                context.place(model)
        loaded: nn.Module = model.eval()
        return loaded

    return patches.patched(
        {"transformers:PreTrainedModel.from_pretrained": classmethod(from_pretrained)}
    )
