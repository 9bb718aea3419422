"""What CUDA kernels allocate and free within themselves, where no tracing can see it.

Each rule names the upstream code that it mirrors; paths are under ``aten/src/ATen/native`` unless
they say otherwise. A rule gets the operator's positional arguments.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple
from unittest import mock

import torch

from .. import _torch_compat as compat
from .._core.device import Device
from .._hardware.chips import chip_of
from .shapes import cudnns_order


class Scratch(NamedTuple):
    """Sizes in bytes, allocated before and after the result. All are freed on return."""

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    blas: bool = False
    """The kernel takes the thread's cuBLAS handle, and with it a workspace."""
    fuses_bias: bool = False
    """It goes through cuBLASLt, which may have a workspace of its own."""
    note: str = ""
    backwards: bool = False
    """It allocates its results last to first."""
    sums: tuple[int, int] | None = None
    """The rows and columns of a reduction, whose buffer depends on the card."""
    unless: tuple[Callable[..., bool], tuple[object, ...], Any] | None = None
    """A question for the card, its facts, and the ``Scratch`` of a card that answers yes."""


NONE = Scratch()
RULES: dict[str, Callable[..., Scratch]] = {}


def _decide(*names: str) -> Callable[[Callable[..., Scratch]], Callable[..., Scratch]]:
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


@_decide("mm", "bmm")
def _product(first: torch.Tensor, second: torch.Tensor, *_: Any) -> Scratch:
    """``cuda/Blas.cpp``: ``prepare_matrix_for_cublas`` copies what is not row- or column-major."""
    return Scratch(after=_for_blas(first, second), blas=True)


@_decide("addmm", "baddbmm")
def _product_with_bias(bias: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> Scratch:
    """``addmm_out_cuda_impl`` gives cuBLASLt the product of two matrices with a vector for bias."""
    fuses = bias.dim() == 1 and second.dim() == 2 and min(second.shape) > 1
    return Scratch(after=_for_blas(first, second), blas=True, fuses_bias=fuses)


@_decide("mv", "addmv", "dot", "_grouped_mm", "transformers::grouped_mm_fallback")
def _other_products(*_: Any) -> Scratch:
    return Scratch(blas=True)


@_decide("_softmax", "_log_softmax")
def _softmax(source: torch.Tensor, *_: Any) -> Scratch:
    """``cuda/SoftMax.cu``: ``host_softmax`` makes its input contiguous."""
    return Scratch(after=_contiguous(source))


@_decide("_softmax_backward_data")
def _softmax_backward(gradient: torch.Tensor, *_: Any) -> Scratch:
    """``cuda/SoftMax.cu``: ``softmax_backward_cuda_out`` first forms ``grad * output``."""
    return Scratch(after=(_size(gradient), *_contiguous(gradient)))


@_decide("_log_softmax_backward_data")
def _log_softmax_backward(gradient: torch.Tensor, *_: Any) -> Scratch:
    """``cuda/SoftMax.cu``: ``host_softmax_backward`` makes the gradient contiguous."""
    return Scratch(after=_contiguous(gradient))


@_decide("native_layer_norm")
def _layer_norm(source: torch.Tensor, *_: Any) -> Scratch:
    """``cuda/layer_norm_kernel.cu``: ``expect_contiguous`` on the input."""
    return Scratch(before=_contiguous(source))


@_decide("native_layer_norm_backward")
def _layer_norm_backward(gradient: torch.Tensor, source: torch.Tensor, *_: Any) -> Scratch:
    return Scratch(before=_contiguous(source, gradient))


@_decide("sort")
def _sort(source: torch.Tensor, *_: Any) -> Scratch:
    """``cuda/Sort.cpp``: over 4,096 keys go to a radix sort, which needs a second buffer."""
    radix = source.dim() > 0 and source.shape[-1] > 4096
    return Scratch(after=(_size(source), source.numel() * 8) if radix else ())


@_decide("embedding_dense_backward")
def _embedding_backward(gradient: torch.Tensor, ids: torch.Tensor, rows: int, *_: Any) -> Scratch:
    """``cuda/Embedding.cu``: over 3,072 ids are sorted, and summed in fp32 segments of ten."""
    count = ids.numel()
    if count <= 3072:
        return Scratch(before=_contiguous(gradient))
    segments = count // 10 + min(count, rows)
    return Scratch(
        (*_contiguous(gradient), count * 8, count * 8), (segments * gradient.shape[-1] * 4,)
    )


@_decide("convolution")
def _convolution(source: torch.Tensor, weight: torch.Tensor, *_: Any) -> Scratch:
    """``Convolution.cpp`` copies to the backend's layout. cuDNN picks its workspace at run time."""
    note = "cuDNN's convolution workspaces are not counted"
    return Scratch(before=_in_order(cudnns_order(source, weight), source, weight), note=note)


@_decide("convolution_backward")
def _convolution_backward(
    gradient: torch.Tensor, source: torch.Tensor, weight: torch.Tensor, *_: Any
) -> Scratch:
    return Scratch(before=_in_order(cudnns_order(source, weight), source, weight, gradient))


def _in_order(order: torch.memory_format, *tensors: torch.Tensor) -> tuple[int, ...]:
    return tuple(_size(t) for t in tensors if not t.is_contiguous(memory_format=order))


@_decide("_safe_softmax")
def _safe_softmax(source: torch.Tensor, *_: Any) -> Scratch:
    """``transformers/attention.cpp`` compares the input with -inf, to find rows that are masked."""
    return Scratch(after=(source.numel(),))


@_decide("native_dropout")
def _dropout(*_: Any) -> Scratch:
    """``cuda/Dropout.cu`` makes the mask first."""
    return Scratch(backwards=True)


@_decide("sum", "mean")
def _reduction(source: torch.Tensor, dims: list[int] | None = None, *_: Any) -> Scratch:
    """``cuda/Reduce.cuh`` needs a large buffer where the innermost dimension is kept."""
    summed = {dim % source.dim() for dim in dims or ()} if source.dim() else set()
    varying = [dim for dim in range(source.dim()) if source.shape[dim] > 1]
    if not (summed and varying and source.numel()) or min(varying, key=source.stride) in summed:
        return NONE
    rows = prod(source.shape[dim] for dim in summed)
    return Scratch(sums=(rows, source.numel() // rows))


@_decide("_ctc_loss_backward")
def _ctc_backward(*args: Any) -> Scratch:
    """``cuda/LossCTC.cu`` fills ``log_beta``, which is as large as ``log_alpha``."""
    return Scratch(before=(_size(args[6]),))


@_decide("bitsandbytes::quantize_4bit", "bitsandbytes::quantize_blockwise")
def _quantize(*_: Any) -> Scratch:
    """bitsandbytes ``backends/cuda/ops.py``: the scales come before the packed values."""
    return Scratch(backwards=True)


@_decide("bitsandbytes::gemm_4bit")
def _four_bit_product(
    source: torch.Tensor, packed: Any, shape: Any, scales: Any, block: int, *more: Any
) -> Scratch:
    """bitsandbytes ``backends/cuda/ops.py``: ``gemm_4bit`` and ``_dequant_linear_fallback``."""
    width = source.shape[-1]
    weights = prod(shape)
    nested = len(more) > 2 and more[2] is not None
    scales_twice = (weights // block * 4,) * 2 if nested else ()
    before = (*scales_twice, weights * source.element_size(), *_contiguous(source))
    if width % block:
        return Scratch(before, blas=True)
    facts = (source.dtype, source.numel() // width, shape[0], width)
    return Scratch(before, blas=True, unless=(_fuses, facts, Scratch(_contiguous(source))))


def _fuses(device: Device, dtype: torch.dtype, rows: int, outputs: int, width: int) -> bool:
    """Ask bitsandbytes' own rule whether this card takes its fused 4-bit kernel."""
    if device.kind != "cuda" or rows > 1536:
        return rows <= 4
    with compat.cuda_names_present():
        ops = importlib.import_module("bitsandbytes.backends.cuda.ops")
    rule = getattr(ops, "_gemm_4bit_use_custom_cuda", None)
    if rule is None:
        return rows <= 4
    card = (chip_of(device).multiprocessors, *(device.compute_capability or ()))
    with mock.patch.object(ops, "_gpu_dispatch_props", return_value=card):
        return bool(inspect.unwrap(rule)(0, dtype, rows, outputs, width))


@_decide("bitsandbytes::int8_vectorwise_quant")
def _int8_rows(source: torch.Tensor, threshold: float = 0.0) -> Scratch:
    """bitsandbytes ``backends/cuda/ops.py``: outliers are found with ``A.abs() >= threshold``."""
    return Scratch(after=(_size(source), source.numel()) if threshold else ())


@_decide("bitsandbytes::int8_scaled_mm")
def _int8_product(rows: torch.Tensor, weight: torch.Tensor, *more: Any) -> Scratch:
    """bitsandbytes ``backends/default/ops.py``: an int32 product, dequantized through fp16."""
    count = rows.numel() // rows.shape[-1] * weight.shape[0]
    dtype = more[3] if len(more) > 3 else torch.float16
    before = (count * 4,) if dtype == torch.float16 else (count * 4, count * 2)
    return Scratch(before, blas=rows.shape[-1] % 4 != 0)  # else it has a cuBLAS handle of its own


@_decide("bitsandbytes::int8_mixed_scaled_mm")
def _int8_mixed_product(source: torch.Tensor, rows: Any, weight: Any, *_: Any) -> Scratch:
    note = "int8 outlier columns depend on the data, and are taken to be none"
    return _int8_product(rows, weight, None, None, None, source.dtype)._replace(note=note)
