"""A ``from_pretrained`` for simulations, which reads the config and fetches no weights."""

from __future__ import annotations

import contextlib
import copy
from typing import Any
from unittest import mock

import torch
import transformers
from torch import nn

from .._core.errors import Undecidable
from .build import outline
from .config import load_config, stored_quantization
from .context import BuildContext
from .quantize import quantize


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
        if (settings or stored) and not isinstance(settings, transformers.BitsAndBytesConfig):
            raise Undecidable("only bitsandbytes quantization is modelled")
        dtype = options.pop("dtype", None) or options.pop("torch_dtype", None)
        if dtype in (None, "auto"):
            if dtype is None and not settings and transformers.__version__.startswith("4."):
                dtype = torch.float32  # transformers 4 ignores the stored dtype unless asked
            else:
                dtype = config.dtype or torch.float32
        attention = options.pop("attn_implementation", None)
        for name, value in options.items():
            if hasattr(config, name):
                setattr(config, name, value)
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        model = outline(cls, config, dtype, attention, context)
        if settings:
            with context.tracked():
                quantize(model, settings, context, stored=bool(stored))
        elif options.get("device_map") not in (None, "cpu"):
            with context.tracked():
                context.warm_up(sum(parameter.nbytes for parameter in model.parameters()))
                context.place(model)
        return model.eval()

    return mock.patch.object(
        transformers.PreTrainedModel, "from_pretrained", classmethod(from_pretrained)
    )
