"""Simulating FlashAttention-2 on a machine where flash-attn cannot be installed."""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Protocol

import torch
import transformers
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..._core import patches
from ..._core.errors import Unsupported

_FLASH = "flash_attention_2"


class _AttentionLayer(Protocol):
    config: transformers.PretrainedConfig


@contextlib.contextmanager
def flash_attention_by(
    kernel: Callable[[Tensor, Tensor, Tensor], Tensor], note: Callable[[str], None]
) -> Iterator[None]:
    """Let models that support FlashAttention-2 select it, and run it with ``kernel``.

    ``note`` is called with a message if flash-attn is not installed here.
    """
    check = transformers.PreTrainedModel._check_and_adjust_attn_implementation

    def accept(
        self: transformers.PreTrainedModel,
        attn_implementation: str | None,
        *args: object,
        **kwargs: object,
    ) -> object:
        if attn_implementation != _FLASH:
            return check(self, attn_implementation, *args, **kwargs)
        if not self._supports_flash_attn:
            raise Unsupported(f"{type(self).__name__} has no {_FLASH}", fix={"attention": "sdpa"})
        if importlib.util.find_spec("flash_attn") is None:
            note("flash-attn is taken to be installed on the target")
        return _FLASH

    def forward(
        module: _AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *args: object,
        **kwargs: object,
    ) -> tuple[Tensor, None]:
        """Follow transformers' ``integrations/flash_attention.py``, for unpadded sequences."""
        if query.dtype == torch.float32:
            autocast = torch.is_autocast_enabled("cuda")
            dtype = torch.get_autocast_dtype("cuda") if autocast else module.config.dtype
            if dtype == torch.float32:
                raise Unsupported(f"{_FLASH} needs fp16 or bf16", fix={"attention": "sdpa"})
            query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
        return kernel(query, key, value).transpose(1, 2), None

    ALL_ATTENTION_FUNCTIONS[_FLASH] = forward
    try:
        with patches.patched({f"transformers:PreTrainedModel.{check.__name__}": accept}):
            yield
    finally:
        del ALL_ATTENTION_FUNCTIONS[_FLASH]
