"""Computing on the CPU what a CUDA kernel would have."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .._ml import torch_compat as compat
from .._ml.tracing.operators import OperatorInfo, map_tensors, tensors_in
from .values import on_host

# A CPU without 16-bit instructions is some fifty times slower on these than in fp32.
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution_backward"}
_HALF = (torch.float16, torch.bfloat16)


def compute(info: OperatorInfo, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    """Run an operator on the CPU, over the bytes of its tensors. Raise what the CPU raises."""
    function: Callable[..., object] = info.operator
    widen = info.name in _PRODUCTS and not info.written
    if info.name in _EQUIVALENTS and not info.written:
        function = _EQUIVALENTS[info.name]
        widen = info.name != "cudnn_batch_norm"  # it updates its arguments

    def convert(value: object) -> object:
        if isinstance(value, torch.Generator):
            return None
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return map_tensors(_widened if widen else on_host, value)

    given = [*args, *kwargs.values()]
    with _seeded_by_card(given) if info.is_random else contextlib.nullcontext():
        return function(*map(convert, args), **{key: convert(v) for key, v in kwargs.items()})


def _widened(tensor: Tensor) -> Tensor:
    return on_host(tensor).float() if tensor.dtype in _HALF else on_host(tensor)


@contextlib.contextmanager
def _seeded_by_card(given: Sequence[object]) -> Iterator[None]:
    """Draw numbers that the card's generator decides, and leave the CPU's generator as it was."""
    cards = [tensor.get_device() for tensor in tensors_in(given) if tensor.is_cuda]
    usual = torch.cuda.default_generators[cards[0] if cards else torch.cuda.current_device()]
    source = next((value for value in given if isinstance(value, torch.Generator)), usual)
    state = torch.default_generator.get_state()
    torch.default_generator.manual_seed(hash((source.initial_seed(), source.get_offset())))
    try:
        yield
    finally:
        torch.default_generator.set_state(state)


# Operators that only CUDA has, or whose arguments the CPU refuses. Each function returns the
# leading results. The others stay unknown.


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
    if is_causal and query.shape[-2] != key.shape[-2]:
        raise NotImplementedError("kernels differ in the corner that such a mask starts from")
    result: Tensor = compat.math_attention(
        query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=True
    )[0]
    return result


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


_EQUIVALENTS: dict[str, Callable[..., object]] = {
    "_scaled_dot_product_flash_attention": _attention,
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
