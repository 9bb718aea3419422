"""Results of operators whose meta kernels are missing, too strict, or unlike the real ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def _int8_rows(source: torch.Tensor, threshold: float = 0.0) -> Any:
    outliers = source.new_empty(0, dtype=torch.int64) if threshold else None
    scales = source.new_empty(source.numel() // source.shape[-1], dtype=torch.float32)
    return source.new_empty(source.shape, dtype=torch.int8), scales, outliers


def _int8_mixed_product(source: torch.Tensor, rows: torch.Tensor, weight: Any, *_: Any) -> Any:
    return source.new_empty((*rows.shape[:-1], weight.shape[0])), source.new_empty(0)


def _grouped_product(
    first: torch.Tensor, second: torch.Tensor, offsets: Any = None, *_: Any
) -> Any:
    """torch's meta kernel takes bf16 alone, though the real ones fall back to a loop."""
    if first.dim() == second.dim():
        groups = len(offsets) if first.dim() == 2 else len(first)
        return first.new_empty((groups, first.shape[-2], second.shape[-1]))
    return first.new_empty((first.shape[-2], second.shape[-1]))


def _histogram(source: torch.Tensor, bins: int = 100, *_: Any) -> Any:
    """The meta kernel refuses integers, as the CPU's does. CUDA's takes them."""
    return source.new_empty(bins)


def _ctc_gradient(gradient: torch.Tensor, log_probabilities: torch.Tensor, *_: Any) -> Any:
    return log_probabilities.new_empty(log_probabilities.shape)


def _weight_norm_gradients(
    _: Any, direction: torch.Tensor, length: torch.Tensor, *rest: Any
) -> Any:
    return direction.new_empty(direction.shape), length.new_empty(length.shape)


def require_one_dtype(name: str, args: Any) -> None:
    """Meta kernels let through mixed dtypes that the real products refuse."""
    if name in ("mm", "addmm", "bmm", "baddbmm", "convolution"):
        dtypes = {str(tensor.dtype) for tensor in args if isinstance(tensor, torch.Tensor)}
        if len(dtypes) > 1:
            raise RuntimeError(f"the operands of {name} are {' and '.join(sorted(dtypes))}")


SHAPES: dict[str, Callable[..., Any]] = {
    "bitsandbytes::int8_vectorwise_quant": _int8_rows,
    "bitsandbytes::int8_mixed_scaled_mm": _int8_mixed_product,
    "_grouped_mm": _grouped_product,
    "_ctc_loss_backward": _ctc_gradient,
    "_weight_norm_interface_backward": _weight_norm_gradients,
    "histc": _histogram,
}
