"""Applying a workload's precision with torch's dtypes and autocast."""

from __future__ import annotations

import functools
import re
import types
from collections.abc import Iterable

import torch
from torch import nn

from ..._core.fields import MIXED, TORCH_DTYPES
from ..._core.workload import Workload, arithmetic


def torch_dtype(name: str | None) -> torch.dtype:
    """Return the torch dtype for a precision's name, or float32 for ``None``."""
    dtype: torch.dtype = getattr(torch, TORCH_DTYPES[name or "fp32"])
    return dtype


def weight_dtype(workload: Workload) -> torch.dtype:
    """Return the dtype of the weights that are not quantized."""
    return torch_dtype("fp32" if workload.precision in MIXED else arithmetic(workload))


def keep_in_fp32(model: nn.Module, patterns: Iterable[str] | None) -> None:
    """Convert to fp32 the parameters that match a list such as ``_keep_in_fp32_modules``."""
    pattern = "|".join(name.replace("*", ".*") for name in patterns or ())
    if not pattern:
        return
    for name, parameter in model.named_parameters():
        if re.search(pattern, name):
            parameter.data = parameter.data.float()


def autocast_forward(model: nn.Module, device_type: str, dtype: torch.dtype) -> None:
    """Run ``forward`` under autocast, as accelerate does, so that callers need not."""
    plain = type(model).forward

    @functools.wraps(plain)
    def forward(self: nn.Module, *args: object, **kwargs: object) -> object:
        with torch.autocast(device_type, dtype=dtype):
            return plain(self, *args, **kwargs)

    model.forward = types.MethodType(forward, model)
