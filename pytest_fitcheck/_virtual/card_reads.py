"""Logging which facts of the card a pass depends on, so that it can serve other cards too.

Python code *asks* for a fact, and may remember it. A kernel *uses* one anew each time. torch's C++
reads the card unseen, so an operator counts as using the whole chip unless it is listed here.
``_control/body_states.py`` says what each fact is.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._core import patches
from .._ml import torch_compat as compat
from .._ml.tracing.guesses import calling_frame
from .._ml.tracing.operators import tensors_in
from . import recorder, runtime


def _names(text: str) -> set[str]:
    return set(text.split())


_PROPERTIES = {"major": "family", "minor": "capability", "total_memory": "memory"}
_PROPERTIES |= dict.fromkeys(["multi_processor_count", "max_threads_per_multi_processor"], "chip")
_PROPERTIES |= {"shared_memory_per_block_optin": "capability", "warp_size": "count"}
# torch's own checks at CUDA's start only warn.
_STARTING = ("_check_capability", "_check_cubins")

# The host code of these, in aten/src/ATen/native/cuda, allocates and refuses the same on any card.
_ANY_CARD = _names("""
    _assert_async _foreach_add _foreach_addcdiv _foreach_addcmul _foreach_copy _foreach_div
    _foreach_lerp _foreach_mul _foreach_sqrt _foreach_zero _fused_adam _fused_adamw
    _local_scalar_dense _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data
    arange avg_pool2d avg_pool2d_backward bernoulli cat copy empty empty_strided equal exponential
    eye fill flip gather gelu gelu_backward index index_select is_set_to linspace
    log_sigmoid_backward log_sigmoid_forward masked_fill max_pool2d_with_indices
    max_pool2d_with_indices_backward mse_loss_backward native_dropout native_dropout_backward
    native_layer_norm nll_loss_backward nll_loss_forward normal random record_stream resize roll
    scatter scatter_add set silu_backward threshold_backward tril triu uniform where zero
""")
# These choose a kernel or a size of tiles by the capability, and by no count of multiprocessors.
_BY_CAPABILITY = _names("_fused_sdp_choice cumsum")
# The virtual cuDNN is the same on any card. ``use_cudnn`` in Convolution.cpp asks only about bf16.
_CUDNN = _names("""
    convolution_backward cudnn_batch_norm cudnn_batch_norm_backward cudnn_convolution
    cudnn_convolution_transpose
""")
_EFFICIENT = _names("_efficient_attention_forward _scaled_dot_product_efficient_attention")
_EFFICIENT_BACKWARD = {f"{name.removesuffix('_forward')}_backward" for name in _EFFICIENT}
_REDUCTIONS = _names("""
    all amax amin aminmax any argmax argmin linalg_vector_norm max mean min prod std sum var
    var_mean
""")
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "addmv", "dot"}
# setReduceConfig in Reduce.cuh asks for the multiprocessors only at 256 values for each thread. At
# least 4 threads share a result, and 512 if it is the only one.
_MAX_FOR_EACH, _MAX_FOR_ONE = 255 * 4, 255 * 512
# Up to this width, cutlassF.h and cutlassB.h have the same tiles for any card. So many keys are one
# block to ``set_params_splitkv`` in flash_api.cpp, which splits more by the multiprocessors.
_NARROW, _ONE_BLOCK = 64, 256
_ALIGNMENT = 16  # ``minimum_gemm_alignment`` in sdp_utils.cpp, in bytes, where it is strictest

FactOf = Callable[[Sequence[object], object], bytes]
"""Takes an operator's arguments and its result."""


def install() -> None:
    """Have the attributes of a card's properties log that they are asked for."""
    compat.once_cuda_starts(
        lambda: compat.watch_device_properties(lambda name: _ask(_PROPERTIES.get(name, "name")))
    )
    target = "torch.cuda.memory:set_per_process_memory_fraction"

    def with_memory(function: Callable[..., None], *args: object, **kwargs: object) -> None:
        _ask("memory")
        function(*args, **kwargs)

    patches.patch_everywhere(target, patches.around(target, with_memory))


def fact_used_by(operator: compat.Operator, name: str) -> bytes | FactOf:
    """Return the fact that an operator's kernel uses, or a function that tells for one call."""
    name = name.removesuffix("_")
    if name in _ANY_CARD or torch.Tag.pointwise in operator.tags:
        return b""
    rule = next((rule for names, rule in _RULES if name in names), None)
    return rule or (b"capability" if name in _BY_CAPABILITY else b"chip")


def _of_product(args: Sequence[object], result: object) -> bytes:
    is_usual = isinstance(result, Tensor) and result.dtype in (torch.float32, torch.float16)
    is_bf16 = isinstance(result, Tensor) and result.dtype == torch.bfloat16
    return b"workspace" if is_usual else b"family" if is_bf16 else b"capability"


def _of_cudnn(args: Sequence[object], result: object) -> bytes:
    return b"family" if any(t.dtype == torch.bfloat16 for t in tensors_in(args)) else b"era"


def _of_efficient(args: Sequence[object], result: object) -> bytes:
    """Return what decides both that this kernel is chosen, and what it allocates."""
    tensors = tensors_in(args[:3])
    for each in tensors:
        steps = (each.storage_offset(), each.shape[-1], *each.stride()[:-1])
        if each.shape[-1] > _NARROW or any(step * each.itemsize % _ALIGNMENT for step in steps):
            return b"capability"
    return b"era" if tensors[0].dtype == torch.float32 else b"family"


def _of_flash(args: Sequence[object], result: object) -> bytes:
    key = tensors_in(args)[1]
    is_one_block = key.dim() == 4 and max(key.shape[1:3]) <= _ONE_BLOCK
    return b"family" if is_one_block and key.shape[-1] <= _NARROW else b"chip"


def _of_layer_norm_backward(args: Sequence[object], result: object) -> bytes:
    """``LaunchGammaBetaBackwardCUDAKernel`` asks for the multiprocessors only past so many rows."""
    return b"" if _rows(args[0]) <= 64 * 1024 else b"chip"


def _of_embedding_backward(args: Sequence[object], result: object) -> bytes:
    """``embedding_dense_backward_cuda`` sorts with CUB only past so many rows, or to count them."""
    return b"" if _rows(args[0]) <= 3072 and not args[4] else b"chip"


def _rows(tensor: object) -> int:
    assert isinstance(tensor, Tensor)
    return tensor.shape[:-1].numel()


def _of_reduction(args: Sequence[object], result: object) -> bytes:
    source, first = args[0], result[0] if isinstance(result, tuple) else result
    if not isinstance(source, Tensor) or not isinstance(first, Tensor):
        return b"chip"
    most = _MAX_FOR_ONE if first.numel() == 1 else _MAX_FOR_EACH * first.numel()
    return b"" if source.numel() <= most else b"chip"


_RULES: list[tuple[set[str], FactOf]] = [
    (_PRODUCTS, _of_product),
    (_REDUCTIONS, _of_reduction),
    ({"native_layer_norm_backward"}, _of_layer_norm_backward),
    ({"embedding_dense_backward"}, _of_embedding_backward),
    (_CUDNN, _of_cudnn),
    (_EFFICIENT, _of_efficient),
    (_EFFICIENT_BACKWARD, lambda args, result: _of_efficient(args[1:], result)),
    ({"_flash_attention_forward", "_scaled_dot_product_flash_attention"}, _of_flash),
]


def _ask(fact: str) -> None:
    """Log a fact, unless it is known to reach only some of the tests that are being collected."""
    frame, outer = sys._getframe(), calling_frame()
    while frame.f_back and frame is not outer:
        if frame.f_code.co_name in _STARTING:
            return
        frame = frame.f_back
    if runtime.thread.flags.in_operator:
        runtime.report(b"used", fact.encode())
    elif not (recorder.current.claims and recorder.current.claims(fact)):
        runtime.report(b"asked", fact.encode())
