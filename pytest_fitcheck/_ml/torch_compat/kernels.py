"""ATen's private operators, which a real device reaches and the meta device does not."""

from __future__ import annotations

from collections.abc import Callable

import torch

_aten = torch.ops.aten
_Attention = Callable[..., tuple[torch.Tensor, ...]]
"""An attention kernel. Its first result is the output."""

math_attention: _Attention = _aten._scaled_dot_product_attention_math
cpu_flash_attention: _Attention = _aten._scaled_dot_product_flash_attention_for_cpu
flash_attention: _Attention = _aten._scaled_dot_product_flash_attention
efficient_attention: _Attention = _aten._scaled_dot_product_efficient_attention
softmax_kernel: Callable[..., torch.Tensor] = _aten._softmax
log_softmax_kernel: Callable[..., torch.Tensor] = _aten._log_softmax
