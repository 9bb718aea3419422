"""Choose the attention kernel that a device would, and allocate what that kernel does."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from ..._core.device import Device
from ..._core.units import round_up
from ..._ml import torch_compat as compat
from ..._ml.tracing.releases import TORCH
from .tracer import Tracer

_HALF = (torch.float16, torch.bfloat16)
_GROUPED_EFFICIENT = TORCH >= (2, 14)  # can_use_mem_efficient_attention; pytorch#191085
_PREFERS_CUDNN = TORCH >= (2, 10)  # check_prefer_cudnn_attention; the 2.9 wheels' cuDNN is too old
_DEFAULT_ORDER = ("flash", "efficient", "math", "cudnn")
# Backward sums the queries' gradients in fp32, in whole tiles of tokens and of features.
_ACCUMULATOR_TILES = {"flash": (128, 32), "efficient": (64, 64), "cudnn": (1, 1)}
_BACKENDS: dict[int, tuple[str, Callable[[], bool]]] = {
    SDPBackend.FLASH_ATTENTION.value: ("flash", torch.backends.cuda.flash_sdp_enabled),
    SDPBackend.EFFICIENT_ATTENTION.value: (
        "efficient",
        torch.backends.cuda.mem_efficient_sdp_enabled,
    ),
    SDPBackend.MATH.value: ("math", torch.backends.cuda.math_sdp_enabled),
    SDPBackend.CUDNN_ATTENTION.value: ("cudnn", torch.backends.cuda.cudnn_sdp_enabled),
}


class AttentionCall(NamedTuple):
    """The facts about one attention call that decide its kernel, together with the device."""

    order: tuple[str, ...]
    """The enabled backends, by priority."""
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    dense: bool
    """Four dimensions, equal batches, and a last stride of one."""
    grouped: bool
    """Keys and values have another number of heads than queries."""
    masked: bool
    mask_needs_grad: bool
    ragged_causal: bool
    """Causal, with queries and keys of different lengths."""
    one_key: bool
    one_query: bool
    dropout: float
    backward: bool


def choose_backend(device: Device, call: AttentionCall) -> str | None:
    """Return the name of the attention backend that the device would use, or None if none can.

    Mirrors ``select_sdp_backend`` in ``aten/src/ATen/native/transformers/cuda/sdp_utils.cpp``.
    """
    if device.kind == "cpu":  # sdp_utils_cpp.cpp
        fused = call.dense and call.head_dim == call.value_dim
        supported = {"flash": fused and not call.dropout and not call.mask_needs_grad, "math": True}
        return next((name for name in call.order if supported.get(name)), None)
    capability = device.compute_capability or (8, 0)
    half, ampere = call.dtype in _HALF, capability >= (8, 0)
    # These cards have too little shared memory for flash's backward with wide heads.
    narrow = (8, 6) <= capability <= (8, 9) or capability[0] == 12
    widest_refused = 256 if call.dropout else 224
    too_wide = narrow and call.backward and 192 < call.head_dim <= widest_refused
    if half and capability >= (7, 0):
        alignment = 8
    elif ampere:
        alignment = 4
    else:
        alignment = 1
    efficient_dtypes = (torch.float32, *_HALF) if ampere else (torch.float32, torch.float16)
    fused = call.dense and half and ampere
    supported = {
        "flash": fused
        and call.head_dim == call.value_dim <= 256
        and not (call.masked or call.ragged_causal or too_wide),
        "efficient": call.dense
        and (not call.grouped or (_GROUPED_EFFICIENT and device.kind == "cuda"))
        and call.dtype in efficient_dtypes
        and call.head_dim % alignment == call.value_dim % alignment == 0,
        "cudnn": fused and device.kind == "cuda" and _cudnn_supports(call, capability),
        "math": True,
    }
    order = call.order
    if order == _DEFAULT_ORDER and _PREFERS_CUDNN and capability[0] in (9, 10):
        order = ("cudnn", *order)
    return next((name for name in order if supported[name]), None)


def _cudnn_supports(call: AttentionCall, capability: tuple[int, int]) -> bool:
    """Return whether cuDNN accepts the call, as ``check_cudnn_tensor_shapes`` decides.

    From torch 2.14, the dropout must also be a multiple of 1/16.
    """
    widest = 256 if capability == (9, 0) else 128
    if any(width > widest or width % 8 for width in (call.head_dim, call.value_dim)):
        return False
    if call.dropout and (call.one_query or (TORCH >= (2, 14) and call.dropout * 16 % 1)):
        return False
    return not (call.mask_needs_grad or call.one_key)


def scaled_dot_product(
    tracer: Tracer,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """Run attention on meta tensors through the backend that the simulated device would choose.

    Mirrors ``scaled_dot_product_attention`` in ``aten/src/ATen/native/transformers/attention.cpp``.
    """
    tensors, mask = (query, key, value), attn_mask
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    flat = all(t.dim() == 4 and t.stride(-1) == 1 and t.shape[0] == query.shape[0] for t in tensors)
    grouped = flat and key.shape[1] != query.shape[1]
    backends = [_BACKENDS[number] for number in compat.sdpa_priority() if number in _BACKENDS]
    call = AttentionCall(
        order=tuple(name for name, enabled in backends if enabled()),
        dtype=query.dtype,
        head_dim=query.shape[-1],
        value_dim=value.shape[-1],
        dense=flat and (enable_gqa or not grouped) and (mask is None or _unit_stride(mask, tracer)),
        grouped=grouped,
        masked=mask is not None,
        mask_needs_grad=mask is not None and mask.requires_grad,
        ragged_causal=is_causal and query.shape[-2] != key.shape[-2],
        one_key=key.shape[-2] == 1,
        one_query=query.shape[-2] == 1,
        dropout=dropout_p,
        backward=torch.is_grad_enabled() and any(t.requires_grad for t in tensors),
    )
    call = AttentionCall._make(
        bool(fact) if isinstance(fact, torch.SymBool) else fact for fact in call
    )
    backend = tracer.choose(choose_backend, call)
    if backend is None:
        raise RuntimeError("No available kernel. Aborting execution.")
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, query.new_zeros(()), query.new_full((), float("-inf")))
    if backend == "math":
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return compat.math_attention(query, key, value, mask, dropout_p, is_causal, **options)[0]
    if tracer.on_cpu:
        flash = compat.cpu_flash_attention
        return flash(query, key, value, dropout_p, is_causal, attn_mask=mask, scale=scale)[0]
    pads = backend == "efficient" and not compat.shapes_only()
    if pads and mask is not None and any(s % 8 for s in mask.stride()[:-1]):
        mask = pad(mask, (0, 8 - mask.shape[-1] % 8))[..., : mask.shape[-1]]  # pad_bias
    return fused_attention(query, key, value, mask, backend)


def _unit_stride(mask: torch.Tensor, tracer: Tracer) -> bool:
    return tracer.on_cpu or mask.stride(-1) == 1 or mask.shape[-1] == 1


def fused_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    backend: str,
) -> torch.Tensor:
    """Allocate as a fused CUDA kernel does, for inputs of shape (batch, heads, tokens, width)."""
    if torch.compiler.is_compiling() or compat.shapes_only():
        return _as_operator(query, key, value, mask)
    width = value.shape[-1]
    if backend == "flash" and width % 8:  # pad_last_dim
        query, key, value = (pad(tensor, (0, -width % 8)) for tensor in (query, key, value))
    output: torch.Tensor = _FusedAttention.apply(query, key, value, mask, backend)
    return output[..., :width] if output.shape[-1] != width else output


def _as_operator(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
) -> torch.Tensor:
    """Call ATen's own fused operator, for use while a graph is captured.

    ``_FusedAttention`` never reads its inputs, so the compiler would drop them as unused.
    """
    if mask is None:
        return compat.flash_attention(query, key, value)[0]
    bias = mask.expand(*query.shape[:3], key.shape[2])
    return compat.efficient_attention(query, key, value, bias, True)[0]


class AutogradContext(Protocol):
    """The ``ctx`` of an autograd function. torch's ``FunctionCtx`` declares too little of it."""

    saved_tensors: tuple[torch.Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: torch.Tensor | None) -> None: ...


class _AttentionContext(AutogradContext, Protocol):
    backend: str


class _FusedAttention(torch.autograd.Function):
    """A fused kernel. It saves inputs, output and an fp32 log-sum-exp per query and head.

    From ``flash_attn/flash_api.cpp``, ``attention.cu`` and ``attention_backward.cu`` in
    ``aten/src/ATen/native/transformers/cuda``. For cuDNN, see ``native/cudnn/MHA.cpp``.
    """

    @staticmethod
    def forward(
        ctx: _AttentionContext,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        backend: str,
    ) -> torch.Tensor:
        batch, heads, length, _ = query.shape
        output = _empty_in_kernel_layout(query, backend, value.shape[-1])
        if backend == "efficient":
            length = round_up(length, 32)
        if backend != "flash" and not any(ctx.needs_input_grad):
            length = 0
        sums = query.new_empty((batch, heads, length), dtype=torch.float32)
        ctx.save_for_backward(query, key, value, mask, output, sums)
        ctx.backend = backend
        return output

    @staticmethod
    def backward(ctx: _AttentionContext, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, mask, output, _ = ctx.saved_tensors
        batch, heads, length, width = query.shape
        backend = ctx.backend
        if backend != "cudnn":
            gradient = gradient.transpose(1, 2).contiguous().transpose(1, 2)
        elif gradient.stride() != output.stride():
            gradient = torch.empty_like(output)
        results = [
            _empty_in_kernel_layout(tensor, backend, tensor.shape[-1])
            for tensor in (query, key, value)
        ]
        mask_gradient = None
        if ctx.needs_input_grad[3]:
            mask_gradient = mask.new_empty((batch, heads, length, round_up(key.shape[2], 16)))
            mask_gradient = mask_gradient[..., : key.shape[2]]
        held = []  # the kernel's own buffers, alive until it returns
        if key.shape[1] != heads and backend != "cudnn":
            held += [t.new_empty((batch, t.shape[2], heads, t.shape[3])) for t in (key, value)]
        if backend == "efficient" and output.dtype not in _HALF:
            (gradient * output).sum(-1)  # the kernel does this itself in 16 bits
        rows, columns = _ACCUMULATOR_TILES[backend]
        rows, columns = round_up(length, rows), round_up(width, columns)
        held += [
            query.new_empty((batch, heads, rows, n), dtype=torch.float32) for n in (1, columns)
        ]
        return *results, mask_gradient, None


def _empty_in_kernel_layout(tensor: torch.Tensor, backend: str, width: int) -> torch.Tensor:
    """Return a tensor like ``tensor``, but ``width`` wide and laid out as the backend's results.

    The efficient kernel puts tokens before heads. The others keep their input's order.
    """
    batch, heads, length, _ = tensor.shape
    if backend != "efficient" and tensor.stride(1) > tensor.stride(2):
        return tensor.new_empty((batch, heads, length, width))
    return tensor.new_empty((batch, length, heads, width)).transpose(1, 2)
