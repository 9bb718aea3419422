"""Operators that a real device breaks into other kernels than the meta device does."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _torch_compat as compat
from .._tracing.operators import tensors_in
from .attention import scaled_dot_product
from .tracer import Tracer

aten = torch.ops.aten


def _dropout(tracer: Tracer, source: torch.Tensor, chance: float, train: bool) -> Any:
    """``Dropout.cpp``: CUDA's fused kernel saves a boolean mask, not noise of the input's dtype."""
    fused = not tracer.on_cpu and train and 0 < chance < 1 and source.numel()
    return aten.native_dropout(source, chance, train)[0] if fused else NotImplemented


def _softmax(kernel: Any) -> Callable[..., Any]:
    """``SoftMax.cpp``: CUDA reads fp16 and writes fp32 with no copy, and returns fp16 gradients."""

    def rule(tracer: Tracer, source: torch.Tensor, dim: int, dtype: Any = None) -> Any:
        direct = tracer.cuda_rules and (source.dtype, dtype) == (torch.float16, torch.float32)
        return kernel(source, dim, True) if direct else NotImplemented

    return rule


def _rms_norm(tracer: Tracer, source: torch.Tensor, shape: Any, weight: Any = None, *_: Any) -> Any:
    """``layer_norm.cpp``: CUDA has a fused kernel for matching dtypes."""
    matching = weight is None or weight.dtype == source.dtype
    if tracer.cuda_rules and matching and not compat.shapes_only():
        return _FusedRmsNorm.apply(source, weight, len(shape))
    return NotImplemented


class _FusedRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Any, weight: Any, dims: int) -> Any:
        output = source.new_empty(source.shape)
        ctx.save_for_backward(
            source, weight, source.new_empty(source.shape[:-dims], dtype=torch.float32)
        )
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        pairs = zip(ctx.saved_tensors[:2], ctx.needs_input_grad, strict=False)
        return *(
            tensor.new_empty(tensor.shape) if needed else None for tensor, needed in pairs
        ), None


_RULES: dict[Any, Callable[..., Any]] = {
    aten.scaled_dot_product_attention.default: scaled_dot_product,
    aten.dropout.default: _dropout,
    aten.softmax.int: _softmax(compat.softmax_kernel),
    aten.log_softmax.int: _softmax(compat.log_softmax_kernel),
    aten.rms_norm.default: _rms_norm,
}
# What these say of a tensor with unknown values: a healthy model has only finite ones.
_FINITE = {aten.isfinite.default: True, aten.isnan.default: False, aten.isinf.default: False}


@contextlib.contextmanager
def device_kernels(tracer: Tracer) -> Iterator[None]:
    def intercept(operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        on_device = any(tensor.is_meta for tensor in tensors_in(args))
        rule = _RULES.get(operator) if on_device else None
        result = rule(tracer, *args, **kwargs) if rule else NotImplemented
        if result is NotImplemented:
            result = compat.pass_on(operator, compat.KERNEL_KEY, keys, *args, **kwargs)
        if on_device and operator in _FINITE and tracer.holds(result) and not compat.shapes_only():
            tracer.values.assume_uniform(result, _FINITE[operator])
        return result

    kernels = {operator: functools.partial(intercept, operator) for operator in (*_RULES, *_FINITE)}
    with compat.kernels_at(compat.KERNEL_KEY, kernels), compat.key_active(compat.KERNEL_KEY):
        yield
