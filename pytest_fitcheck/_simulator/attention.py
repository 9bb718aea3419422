"""Which attention kernel a device would choose, and what that kernel allocates."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from .. import _torch_compat as compat
from .._core.device import Device
from .._core.units import round_up
from .._tracing.releases import TORCH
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


class Call(NamedTuple):
    """What the choice of a kernel depends on, the card aside."""

    order: tuple[str, ...]
    """The enabled backends, by priority."""
    dtype: torch.dtype
    head_dim: int
    value_dim: int
    dense: bool
    """Four dimensions, equal batches, and a last stride of one."""
    grouped: bool
    masked: bool
    mask_learns: bool
    ragged_causal: bool
    one_key: bool
    one_query: bool
    dropout: float
    backward: bool


def choose_backend(device: Device, call: Call) -> str | None:
    """``select_sdp_backend`` in ``aten/src/ATen/native/transformers/cuda/sdp_utils.cpp``."""
    if device.kind == "cpu":  # sdp_utils_cpp.cpp
        fused = call.dense and call.head_dim == call.value_dim
        able = {"flash": fused and not call.dropout and not call.mask_learns, "math": True}
        return next((name for name in call.order if able.get(name)), None)
    capability = device.compute_capability or (8, 0)
    half, ampere = call.dtype in _HALF, capability >= (8, 0)
    # These cards have too little shared memory for flash's backward with wide heads.
    narrow = (8, 6) <= capability <= (8, 9) or capability[0] == 12
    too_wide = narrow and call.backward and 192 < call.head_dim <= (256 if call.dropout else 224)
    alignment = 8 if half and capability >= (7, 0) else 4 if ampere else 1
    fused = call.dense and half and ampere
    able = {
        "flash": fused
        and call.head_dim == call.value_dim <= 256
        and not (call.masked or call.ragged_causal or too_wide),
        "efficient": call.dense
        and (not call.grouped or (_GROUPED_EFFICIENT and device.kind == "cuda"))
        and call.dtype in (torch.float16, torch.float32, *(_HALF if ampere else ()))
        and call.head_dim % alignment == call.value_dim % alignment == 0,
        "cudnn": fused and device.kind == "cuda" and _cudnn_takes(call, capability),
        "math": True,
    }
    preferred = call.order == _DEFAULT_ORDER and _PREFERS_CUDNN and capability[0] in (9, 10)
    return next(
        (name for name in (("cudnn",) if preferred else ()) + call.order if able[name]), None
    )


def _cudnn_takes(call: Call, capability: tuple[int, int]) -> bool:
    """``check_cudnn_tensor_shapes``. torch 2.14 also wants a dropout in sixteenths."""
    widest = 256 if capability == (9, 0) else 128
    if any(width > widest or width % 8 for width in (call.head_dim, call.value_dim)):
        return False
    if call.dropout and (call.one_query or (TORCH >= (2, 14) and call.dropout * 16 % 1)):
        return False
    return not (call.mask_learns or call.one_key)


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
) -> Any:
    """``scaled_dot_product_attention`` in ``aten/src/ATen/native/transformers/attention.cpp``."""
    tensors, mask = (query, key, value), attn_mask
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    flat = all(t.dim() == 4 and t.stride(-1) == 1 and t.shape[0] == query.shape[0] for t in tensors)
    grouped = flat and key.shape[1] != query.shape[1]
    backends = [_BACKENDS[number] for number in compat.sdpa_priority() if number in _BACKENDS]
    call = Call(
        order=tuple(name for name, enabled in backends if enabled()),
        dtype=query.dtype,
        head_dim=query.shape[-1],
        value_dim=value.shape[-1],
        dense=flat and (enable_gqa or not grouped) and (mask is None or _unit_stride(mask, tracer)),
        grouped=grouped,
        masked=mask is not None,
        mask_learns=mask is not None and mask.requires_grad,
        ragged_causal=is_causal and query.shape[-2] != key.shape[-2],
        one_key=key.shape[-2] == 1,
        one_query=query.shape[-2] == 1,
        dropout=dropout_p,
        backward=torch.is_grad_enabled() and any(t.requires_grad for t in tensors),
    )
    call = Call._make(bool(fact) if isinstance(fact, torch.SymBool) else fact for fact in call)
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
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, backend: str
) -> torch.Tensor:
    """A fused CUDA kernel on tensors of shape (batch, heads, tokens, width)."""
    if torch.compiler.is_compiling() or compat.shapes_only():
        return _as_operator(query, key, value, mask)
    width = value.shape[-1]
    if backend == "flash" and width % 8:  # pad_last_dim
        query, key, value = (pad(tensor, (0, -width % 8)) for tensor in (query, key, value))
    output: torch.Tensor = _Fused.apply(query, key, value, mask, backend)
    return output[..., :width] if output.shape[-1] != width else output


def _as_operator(query: Any, key: Any, value: Any, mask: Any) -> torch.Tensor:
    """A graph needs real operators, or it would find the inputs unused and drop them."""
    if mask is None:
        output: torch.Tensor = compat.flash_attention(query, key, value)[0]
    else:
        bias = mask.expand(*query.shape[:3], key.shape[2])
        output = compat.efficient_attention(query, key, value, bias, True)[0]
    return output


class _Fused(torch.autograd.Function):
    """It keeps its inputs, its output and one fp32 log-sum-exp for each query and head.

    From ``flash_attn/flash_api.cpp``, ``attention.cu`` and ``attention_backward.cu`` in
    ``aten/src/ATen/native/transformers/cuda``. For cuDNN, see ``native/cudnn/MHA.cpp``.
    """

    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, mask: Any, backend: str) -> Any:
        batch, heads, length, _ = query.shape
        output = _like(query, backend, value.shape[-1])
        if backend == "efficient":
            length = round_up(length, 32)
        if backend != "flash" and not any(ctx.needs_input_grad):
            length = 0
        sums = query.new_empty((batch, heads, length), dtype=torch.float32)
        ctx.save_for_backward(query, key, value, mask, output, sums)
        ctx.backend = backend
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        query, key, value, mask, output, _ = ctx.saved_tensors
        batch, heads, length, width = query.shape
        backend = ctx.backend
        if backend != "cudnn":
            gradient = gradient.transpose(1, 2).contiguous().transpose(1, 2)
        elif gradient.stride() != output.stride():
            gradient = torch.empty_like(output)
        results = [_like(tensor, backend, tensor.shape[-1]) for tensor in (query, key, value)]
        learned = None
        if ctx.needs_input_grad[3]:
            learned = mask.new_empty((batch, heads, length, round_up(key.shape[2], 16)))
            learned = learned[..., : key.shape[2]]
        held = []
        if key.shape[1] != heads and backend != "cudnn":
            held += [t.new_empty((batch, t.shape[2], heads, t.shape[3])) for t in (key, value)]
        if backend == "efficient" and output.dtype not in _HALF:
            (gradient * output).sum(-1)  # the kernel does this itself in 16 bits
        rows, columns = _ACCUMULATOR_TILES[backend]
        rows, columns = round_up(length, rows), round_up(width, columns)
        held += [
            query.new_empty((batch, heads, rows, n), dtype=torch.float32) for n in (1, columns)
        ]
        return *results, learned, None


def _like(tensor: torch.Tensor, backend: str, width: int) -> torch.Tensor:
    """The efficient kernel puts tokens before heads. The others keep their input's order."""
    batch, heads, length, _ = tensor.shape
    if backend != "efficient" and tensor.stride(1) > tensor.stride(2):
        return tensor.new_empty((batch, heads, length, width))
    return tensor.new_empty((batch, length, heads, width)).transpose(1, 2)
