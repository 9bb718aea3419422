"""ATen's private operators, which a real device reaches and the meta device does not."""

from __future__ import annotations

import torch

_aten = torch.ops.aten

math_attention = _aten._scaled_dot_product_attention_math
cpu_flash_attention = _aten._scaled_dot_product_flash_attention_for_cpu
flash_attention = _aten._scaled_dot_product_flash_attention
efficient_attention = _aten._scaled_dot_product_efficient_attention
softmax_kernel = _aten._softmax
log_softmax_kernel = _aten._log_softmax
