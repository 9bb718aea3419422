"""What CUDA kernels allocate and free within themselves, where no tracing can see it.

Each rule names the upstream code that it mirrors; paths are under ``aten/src/ATen/native`` unless
they say otherwise. A rule gets the operator's positional arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import torch


class Scratch(NamedTuple):
    """Sizes in bytes, allocated before and after the result. All are freed on return."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    blas: bool = False
    """The kernel takes the thread's cuBLAS handle, and with it a workspace."""
    note: str = ""
    backwards: bool = False
    """It allocates its results last to first."""


NONE = Scratch()
RULES: dict[str, Callable[..., Scratch]] = {}


def _rule(*names: str) -> Callable[[Callable[..., Scratch]], Callable[..., Scratch]]:
    def register(function: Callable[..., Scratch]) -> Callable[..., Scratch]:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _contiguous(*tensors: torch.Tensor) -> tuple[int, ...]:
    return tuple(_size(tensor) for tensor in tensors if not tensor.is_contiguous())


def _for_blas(*matrices: torch.Tensor) -> tuple[int, ...]:
    def usable(matrix: torch.Tensor) -> bool:
        (rows, columns), (down, across) = matrix.shape[-2:], matrix.stride()[-2:]
        by_rows, by_columns = across == 1 and down >= columns, down == 1 and across >= rows
        return by_rows or by_columns or matrix.is_contiguous()

    return tuple(_size(matrix) for matrix in matrices if not usable(matrix))


@_rule("mm", "bmm")
def _product(first: torch.Tensor, second: torch.Tensor, *_: Any) -> Scratch:
    """``cuda/Blas.cpp``: ``prepare_matrix_for_cublas`` copies what is not row- or column-major."""
    return Scratch(after=_for_blas(first, second), blas=True)


@_rule("addmm", "baddbmm")
def _product_with_bias(_: torch.Tensor, *matrices: Any) -> Scratch:
    return _product(*matrices)


@_rule("mv", "addmv", "dot", "_grouped_mm", "transformers::grouped_mm_fallback")
def _other_products(*_: Any) -> Scratch:
    return Scratch(blas=True)


@_rule("_softmax", "_log_softmax")
def _softmax(source: torch.Tensor, *_: Any) -> Scratch:
    """``cuda/SoftMax.cu``: ``host_softmax`` makes its input contiguous."""
    return Scratch(after=_contiguous(source))


@_rule("_softmax_backward_data")
def _softmax_backward(gradient: torch.Tensor, *_: Any) -> Scratch:
    """``cuda/SoftMax.cu``: ``softmax_backward_cuda_out`` first forms ``grad * output``."""
    return Scratch(after=(_size(gradient), *_contiguous(gradient)))


@_rule("_log_softmax_backward_data")
def _log_softmax_backward(gradient: torch.Tensor, *_: Any) -> Scratch:
    """``cuda/SoftMax.cu``: ``host_softmax_backward`` makes the gradient contiguous."""
    return Scratch(after=_contiguous(gradient))


@_rule("native_layer_norm")
def _layer_norm(source: torch.Tensor, *_: Any) -> Scratch:
    """``cuda/layer_norm_kernel.cu``: ``expect_contiguous`` on the input."""
    return Scratch(before=_contiguous(source))


@_rule("native_layer_norm_backward")
def _layer_norm_backward(gradient: torch.Tensor, source: torch.Tensor, *_: Any) -> Scratch:
    return Scratch(before=_contiguous(source, gradient))


@_rule("sort")
def _sort(source: torch.Tensor, *_: Any) -> Scratch:
    """``cuda/Sort.cpp``: over 4,096 keys go to a radix sort, which needs a second buffer."""
    radix = source.dim() > 0 and source.shape[-1] > 4096
    return Scratch(after=(_size(source), source.numel() * 8) if radix else ())


@_rule("embedding_dense_backward")
def _embedding_backward(gradient: torch.Tensor, ids: torch.Tensor, rows: int, *_: Any) -> Scratch:
    """``cuda/Embedding.cu``: over 3,072 ids are sorted, and summed in fp32 segments of ten."""
    count = ids.numel()
    if count <= 3072:
        return Scratch(before=_contiguous(gradient))
    segments = count // 10 + min(count, rows)
    return Scratch(
        (*_contiguous(gradient), count * 8, count * 8), (segments * gradient.shape[-1] * 4,)
    )


@_rule("convolution", "convolution_backward")
def _convolution(first: torch.Tensor, *_: Any) -> Scratch:
    """``Convolution.cpp`` copies to the backend's layout. cuDNN picks its workspace at run time."""
    channels_last = first.dim() == 4 and first.is_contiguous(memory_format=torch.channels_last)
    note = "cuDNN's convolution workspaces are not counted"
    return Scratch(before=() if channels_last else _contiguous(first), note=note)


@_rule("bitsandbytes::quantize_4bit", "bitsandbytes::quantize_blockwise")
def _quantize(*_: Any) -> Scratch:
    """bitsandbytes ``backends/cuda/ops.py``: the scales come before the packed values."""
    return Scratch(backwards=True)


@_rule("bitsandbytes::gemm_4bit")
def _four_bit_product(
    source: torch.Tensor, packed: Any, shape: Any, scales: Any, block: int, *more: Any
) -> Scratch:
    """bitsandbytes ``backends/cuda/ops.py``: ``gemm_4bit`` and ``_dequant_linear_fallback``.

    Up to four rows always take the fused kernel, and over 1,536 never do. In between it depends on
    the card's multiprocessors, so the larger need is counted.
    """
    rows = source.numel() // source.shape[-1]
    if rows <= 4 and source.shape[-1] % block == 0:
        return Scratch(before=_contiguous(source))
    weights = prod(shape)
    nested = len(more) > 2 and more[2] is not None
    scales_twice = (weights // block * 4,) * 2 if nested else ()
    note = "4-bit products are taken to dequantize their weight" if rows <= 1536 else ""
    before = (*scales_twice, weights * source.element_size(), *_contiguous(source))
    return Scratch(before, blas=True, note=note)


@_rule("bitsandbytes::int8_vectorwise_quant")
def _int8_rows(source: torch.Tensor, threshold: float = 0.0) -> Scratch:
    """bitsandbytes ``backends/cuda/ops.py``: outliers are found with ``A.abs() >= threshold``."""
    return Scratch(after=(_size(source), source.numel()) if threshold else ())


@_rule("bitsandbytes::int8_scaled_mm")
def _int8_product(rows: torch.Tensor, weight: torch.Tensor, *more: Any) -> Scratch:
    """bitsandbytes ``backends/default/ops.py``: an int32 product, dequantized through fp16."""
    count = rows.numel() // rows.shape[-1] * weight.shape[0]
    dtype = more[3] if len(more) > 3 else torch.float16
    return Scratch((count * 4,) if dtype == torch.float16 else (count * 4, count * 2), blas=True)


@_rule("bitsandbytes::int8_mixed_scaled_mm")
def _int8_mixed_product(source: torch.Tensor, rows: Any, weight: Any, *_: Any) -> Scratch:
    note = "int8 outlier columns depend on the data, and are taken to be none"
    return _int8_product(rows, weight, None, None, None, source.dtype)._replace(note=note)
