"""Run the kernels of a real device, for operators that the meta device breaks up otherwise."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import torch

from ..._ml import torch_compat as compat
from ..._ml.tracing.operators import tensors_in
from .attention import AutogradContext, scaled_dot_product
from .tracer import Tracer

aten = torch.ops.aten


def _dropout(tracer: Tracer, source: torch.Tensor, chance: float, train: bool) -> object:
    """Use CUDA's fused dropout where ``Dropout.cpp`` does.

    It saves a boolean mask, where the generic kernel saves noise of the input's dtype.
    """
    fused = not tracer.on_cpu and train and 0 < chance < 1 and source.numel()
    return aten.native_dropout(source, chance, train)[0] if fused else NotImplemented


def _softmax(kernel: Callable[..., object]) -> Callable[..., object]:
    """Return a rule that calls ``kernel`` directly for an fp16 input and an fp32 result.

    As in ``SoftMax.cpp``, CUDA then makes no copy of the input, and returns fp16 gradients.
    """

    def rule(
        tracer: Tracer, source: torch.Tensor, dim: int, dtype: torch.dtype | None = None
    ) -> object:
        direct = tracer.cuda_rules and (source.dtype, dtype) == (torch.float16, torch.float32)
        return kernel(source, dim, True) if direct else NotImplemented

    return rule


def _rms_norm(
    tracer: Tracer,
    source: torch.Tensor,
    shape: Sequence[int],
    weight: torch.Tensor | None = None,
    *_: object,
) -> object:
    """Use CUDA's fused kernel if the input and weight share a dtype, as ``layer_norm.cpp`` does."""
    matching = weight is None or weight.dtype == source.dtype
    if tracer.cuda_rules and matching and not compat.shapes_only():
        return _FusedRmsNorm.apply(source, weight, len(shape))
    return NotImplemented


class _FusedRmsNorm(torch.autograd.Function):
    """A fused kernel. It saves its input, its weight and one fp32 number per row."""

    @staticmethod
    def forward(
        ctx: AutogradContext, source: torch.Tensor, weight: torch.Tensor | None, dims: int
    ) -> torch.Tensor:
        output = source.new_empty(source.shape)
        ctx.save_for_backward(
            source, weight, source.new_empty(source.shape[:-dims], dtype=torch.float32)
        )
        return output

    @staticmethod
    def backward(ctx: AutogradContext, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors[:2], ctx.needs_input_grad, strict=False)
        gradients = [tensor.new_empty(tensor.shape) if needed else None for tensor, needed in pairs]
        return *gradients, None


# A rule returns NotImplemented to leave the call to torch's own kernel.
_RULES: dict[compat.Operator, Callable[..., object]] = {
    aten.scaled_dot_product_attention.default: scaled_dot_product,
    aten.dropout.default: _dropout,
    aten.softmax.int: _softmax(compat.softmax_kernel),
    aten.log_softmax.int: _softmax(compat.log_softmax_kernel),
    aten.rms_norm.default: _rms_norm,
}
# The results to assume for a tensor with unknown values, which is taken to be finite.
_FINITE = {aten.isfinite.default: True, aten.isnan.default: False, aten.isinf.default: False}


@contextlib.contextmanager
def device_kernels(tracer: Tracer) -> Iterator[None]:
    """Route operators on meta tensors to the kernels that the simulated device would use."""

    def intercept(
        operator: compat.Operator, keys: compat.DispatchKeys, *args: object, **kwargs: object
    ) -> object:
        on_device = any(tensor.is_meta for tensor in tensors_in(args))
        rule = _RULES.get(operator) if on_device else None
        result = rule(tracer, *args, **kwargs) if rule else NotImplemented
        if result is NotImplemented:
            result = compat.pass_on(operator, compat.KERNEL_KEY, keys, *args, **kwargs)
        if on_device and operator in _FINITE:
            mask = cast(torch.Tensor, result)
            if tracer.holds(mask) and not compat.shapes_only():
                tracer.values.assume_uniform(mask, _FINITE[operator])
        return result

    kernels = {operator: functools.partial(intercept, operator) for operator in (*_RULES, *_FINITE)}
    with compat.kernels_at(compat.KERNEL_KEY, kernels), compat.key_active(compat.KERNEL_KEY):
        yield
