"""Results of operators whose meta kernels are missing, too strict, or unlike the real ones."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import torch

from ..._ml.tracing.operators import map_tensors


def _int8_rows(
    source: torch.Tensor, threshold: float = 0.0
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    outliers = source.new_empty(0, dtype=torch.int64) if threshold else None
    scales = source.new_empty(source.numel() // source.shape[-1], dtype=torch.float32)
    return source.new_empty(source.shape, dtype=torch.int8), scales, outliers


def _int8_mixed_product(
    source: torch.Tensor, rows: torch.Tensor, weight: torch.Tensor, *_: object
) -> tuple[torch.Tensor, torch.Tensor]:
    return source.new_empty((*rows.shape[:-1], weight.shape[0])), source.new_empty(0)


def _grouped_product(
    first: torch.Tensor, second: torch.Tensor, offsets: torch.Tensor | None = None, *_: object
) -> torch.Tensor:
    """Return the result of ``_grouped_mm`` for any dtype.

    torch's meta kernel takes only bf16, though the real kernels fall back to a loop.
    """
    if first.dim() == second.dim():
        per_group = offsets if first.dim() == 2 else first
        if per_group is None:
            raise TypeError("a grouped product of two matrices needs offsets")
        groups = len(per_group)
        return first.new_empty((groups, first.shape[-2], second.shape[-1]))
    return first.new_empty((first.shape[-2], second.shape[-1]))


def _histogram(source: torch.Tensor, bins: int = 100, *_: object) -> torch.Tensor:
    """Return the result of ``histc``. CUDA accepts integers, which the meta kernel refuses."""
    return source.new_empty(bins)


def _ctc_gradient(
    gradient: torch.Tensor, log_probabilities: torch.Tensor, *_: object
) -> torch.Tensor:
    return log_probabilities.new_empty(log_probabilities.shape)


def _weight_norm_gradients(
    _: object, direction: torch.Tensor, length: torch.Tensor, *rest: object
) -> tuple[torch.Tensor, torch.Tensor]:
    return direction.new_empty(direction.shape), length.new_empty(length.shape)


def cudnn_memory_format(*operands: object) -> torch.memory_format:
    """Return the memory format that cuDNN uses for a convolution's input and weight.

    Mirrors ``cudnn_conv_suggest_memory_format`` in ``ConvUtils.h``.
    """
    images = [t for t in operands if isinstance(t, torch.Tensor) and t.dim() == 4]
    last = any(t.stride(1) == 1 and t.stride(3) >= t.shape[1] > 1 for t in images)
    return torch.channels_last if last else torch.contiguous_format


def in_cudnn_format(result: object, args: Sequence[object]) -> object:
    """Return a convolution's result, or its gradients, laid out as cuDNN gives them."""
    # The backward operator returns a tuple, and takes the gradient before the input and weight.
    operands = args[:2] if isinstance(result, torch.Tensor) else args[1:3]
    order = cudnn_memory_format(*operands)
    return map_tensors(
        lambda t: torch.empty_like(t, memory_format=order) if t.dim() == 4 else t, result
    )


def require_one_dtype(name: str, args: Sequence[object]) -> None:
    """Raise if a product's operands differ in dtype, which only meta kernels accept."""
    if name in ("mm", "addmm", "bmm", "baddbmm", "convolution"):
        dtypes = {str(tensor.dtype) for tensor in args if isinstance(tensor, torch.Tensor)}
        if len(dtypes) > 1:
            raise RuntimeError(f"the operands of {name} are {' and '.join(sorted(dtypes))}")


def check_cuda_arguments(name: str, args: Sequence[object]) -> None:
    """Raise for arguments that a card's kernel refuses and the meta kernel takes."""
    tensors = [value for value in args if isinstance(value, torch.Tensor)]
    # cudnn_batch_norm in cudnn/BatchNorm.cpp
    if name == "native_batch_norm" and len({tensor.dtype for tensor in tensors[1:]}) > 1:
        raise RuntimeError("batch norm's weights and running statistics differ in dtype")
    # _int8_linear_matmul_impl in bitsandbytes' backends/cuda/ops.py
    if re.fullmatch(r"bitsandbytes::int8_(mixed_)?scaled_mm", name) and tensors[0].dim() > 3:
        raise ValueError("bitsandbytes' int8 product takes two or three dimensions")


# Replacements for meta kernels, by operator name. Each gets the positional arguments.
SHAPES: dict[str, Callable[..., object]] = {
    "bitsandbytes::int8_vectorwise_quant": _int8_rows,
    "bitsandbytes::int8_mixed_scaled_mm": _int8_mixed_product,
    "_grouped_mm": _grouped_product,
    "_ctc_loss_backward": _ctc_gradient,
    "_weight_norm_interface_backward": _weight_norm_gradients,
    "histc": _histogram,
}
