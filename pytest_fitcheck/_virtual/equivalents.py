"""What the CPU runs for operators that only CUDA has, or whose arguments the CPU refuses.

Each function returns the leading results. The others stay unknown.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .._ml import torch_compat as compat

UNREAD = {"logsumexp", "philox_seed", "philox_offset", "dropout_state", "weight_buf"}
"""The arguments of those operators that only their CUDA kernels need."""
_CELLS = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)  # in cudnnRNNMode_t's order


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *_: object,
    scale: float | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    if is_causal and mask is not None:
        later = torch.ones(mask.shape[-2:], dtype=torch.bool, device="cpu").triu(1)
        mask, is_causal = mask.masked_fill(later, -torch.inf), False
    result: Tensor = compat.math_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=True
    )[0]
    return result


def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *_: object,
    scale: float | None = None,
) -> Tensor:
    if is_causal and query.shape[-2] != key.shape[-2]:
        raise NotImplementedError("this kernel starts such a mask from the other corner")
    return _attention(query, key, value, dropout_p, is_causal, scale=scale)


def _attention_gradients(
    tensors: Sequence[Tensor],
    mask: object,
    dropout_p: object,
    is_causal: object,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """``tensors`` are the output's gradient, the query, the key and the value."""
    gradient, query, key, value = tensors
    if dropout_p or query.shape[:-2] != key.shape[:-2] or (is_causal and query.shape != key.shape):
        raise NotImplementedError("the weights of the forward pass cannot be had again")
    bias = mask if isinstance(mask, Tensor) else None
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights = compat.math_attention(query, key, value, bias, 0.0, bool(is_causal), scale=scale)[1]
    weighted = weights * (gradient @ value.mT)
    scores = (weighted - weights * weighted.sum(-1, keepdim=True)) * scale
    return scores @ key, scores.mT @ query, weights.mT @ gradient


def _attention_backward(
    mask_at: int | None, dropout_at: int, causal_at: int
) -> Callable[..., object]:
    """Return the equivalent of a kernel that has these three arguments at such positions."""

    def backward(*args: Tensor, scale: float | None = None) -> object:
        mask = None if mask_at is None else args[mask_at]
        is_causal = args[causal_at] if causal_at < len(args) else False
        return _attention_gradients(args[:4], mask, args[dropout_at], is_causal, scale)

    return backward


def _recurrent(
    source: Tensor,
    weights: list[Tensor],
    weights_each: int,
    weight_buf: Tensor | None,
    hidden: Tensor,
    cell: Tensor | None,
    mode: int,
    hidden_size: int,
    proj_size: int,
    layers: int,
    batch_first: bool,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_sizes: list[int],
    *_: object,
) -> object:
    run: Callable[..., object] = _CELLS[mode]
    state = hidden if cell is None else (hidden, cell)
    settings = (state, weights, weights_each >= 4, layers, dropout, train, bidirectional)
    if batch_sizes:
        return run(source, torch.tensor(batch_sizes, device="cpu"), *settings)
    return run(source, *settings, batch_first)


def _depthwise(
    source: Tensor,
    weight: Tensor,
    size: list[int],
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Tensor:
    unpadded, groups = [0] * len(stride), source.shape[1]
    return torch.convolution(
        source, weight, bias, stride, padding, dilation, False, unpadded, groups
    )


def _biased_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    keeps_sums: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *_: object,
    scale: float | None = None,
) -> Tensor:
    return _attention(query, key, value, dropout_p, is_causal, scale=scale, mask=bias)


def _convolution(
    source: Tensor,
    weight: Tensor,
    padding: list[int],
    stride: list[int],
    dilation: list[int],
    groups: int,
    *_: object,
) -> Tensor:
    unpadded = [0] * len(stride)
    return torch.convolution(
        source, weight, None, stride, padding, dilation, False, unpadded, groups
    )


def _transposed_convolution(
    source: Tensor,
    weight: Tensor,
    padding: list[int],
    extra: list[int],
    stride: list[int],
    dilation: list[int],
    groups: int,
    *_: object,
) -> Tensor:
    return torch.convolution(source, weight, None, stride, padding, dilation, True, extra, groups)


def _histogram(source: Tensor, bins: int = 100, low: float = 0, high: float = 0) -> Tensor:
    return torch.histc(source if source.is_floating_point() else source.double(), bins, low, high)


def _rms_norm(source: Tensor, shape: list[int], weight: Tensor | None, eps: float | None) -> Tensor:
    return functional.rms_norm(source, shape, weight, eps)


EQUIVALENTS: dict[str, Callable[..., object]] = {
    "_scaled_dot_product_flash_attention": _flash_attention,
    "_scaled_dot_product_flash_attention_backward": _attention_backward(None, 10, 11),
    "_scaled_dot_product_efficient_attention_backward": _attention_backward(4, 9, 11),
    "_scaled_dot_product_cudnn_attention_backward": _attention_backward(8, 13, 14),
    "_cudnn_rnn": _recurrent,
    "_conv_depthwise2d": _depthwise,
    "conv_depthwise3d": _depthwise,
    "cudnn_grid_sampler": lambda source, grid: torch.grid_sampler_2d(source, grid, 0, 0, True),
    "cudnn_grid_sampler_backward": lambda source, grid, gradient: (
        torch.ops.aten.grid_sampler_2d_backward(gradient, source, grid, 0, 0, True, [True, True])
    ),
    "_scaled_dot_product_efficient_attention": _biased_attention,
    "_scaled_dot_product_cudnn_attention": _biased_attention,
    "cudnn_convolution": _convolution,
    "cudnn_convolution_transpose": _transposed_convolution,
    "cudnn_batch_norm": torch.native_batch_norm,
    "_fused_rms_norm": _rms_norm,
    "histc": _histogram,
    "_softmax": lambda source, dim, widens: source.softmax(dim),
    "_log_softmax": lambda source, dim, widens: source.log_softmax(dim),
}
