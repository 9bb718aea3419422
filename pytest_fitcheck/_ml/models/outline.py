"""Constructing a transformers model, or its outline.

An outline is a model whose large weights are meta tensors: it has the shapes but takes no memory.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn

from .context import BuildContext
from .precision import keep_in_fp32

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel


def outline(
    cls: type[PreTrainedModel],
    config: PretrainedConfig,
    dtype: torch.dtype,
    attention: str | None,
    context: BuildContext,
) -> nn.Module:
    """Return the model's outline, in the dtypes that ``from_pretrained`` would give."""
    with context.outline():
        return construct(cls, config, dtype, attention)


def construct(
    cls: type[PreTrainedModel], config: PretrainedConfig, dtype: torch.dtype, attention: str | None
) -> nn.Module:
    """Return the model as transformers initialises it."""
    options = {"attn_implementation": attention} if attention else {}
    model: nn.Module = cls._from_config(config, dtype=dtype, **options)
    # As PreTrainedModel._get_dtype_plan does.
    keep_in_fp32(model, getattr(model, "_keep_in_fp32_modules_strict", None))
    if dtype == torch.float16:
        keep_in_fp32(model, getattr(model, "_keep_in_fp32_modules", None))
    return model
