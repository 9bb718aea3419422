"""Autocast for meta tensors, with the policies of ``aten/src/ATen/autocast_mode.{h,cpp}``."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch

from ..._core import patches
from ..._ml import torch_compat as compat
from ..._ml.tracing.operators import map_tensors, tensors_in
from .tracer import Tracer

# torch's dispatcher says which operators have a policy, but not which one.
# Those that are not named here run in fp32.
_LOWERED = frozenset(
    """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    convolution cudnn_convolution cudnn_convolution_transpose prelu addmm addmv addr matmul einsum
    mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul linalg_multi_dot
    _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    mkldnn_rnn_layer _cudnn_rnn _native_multi_head_attention
    _scaled_dot_product_flash_attention scaled_dot_product_attention
    """.split()  # noqa: SIM905
)
_WIDEST = frozenset(
    """addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
    cat stack index_copy""".split()  # noqa: SIM905
)
# On CUDA these get dtype=float32 instead of a copy of their input, unless a dtype is given.
_FP32_RESULT = frozenset(
    "prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum".split()  # noqa: SIM905
)


class _Autocast:
    """The autocast policies of one device type, and its cache of cast weights."""

    def __init__(self, device_type: str) -> None:
        self.device_type = device_type
        self.weights: dict[torch.Tensor, torch.Tensor] = {}

    def run(
        self, operator: compat.Operator, keys: compat.DispatchKeys, *args: object, **kwargs: object
    ) -> object:
        """Cast the arguments as the operator's policy says, and call the operator."""
        name = operator.name().removeprefix("aten::").partition(".")[0]
        eligible = [tensor for tensor in tensors_in(args) if _eligible(tensor)]
        with compat.key_excluded(compat.AUTOCAST_KEY):
            if not eligible:
                return operator(*args, **kwargs)
            if name == "binary_cross_entropy" and self.device_type != "cpu":
                raise RuntimeError(
                    "binary_cross_entropy is unsafe to autocast, and CUDA refuses it"
                )
            if name in _FP32_RESULT and self.device_type != "cpu":
                if not any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
                    kwargs["dtype"] = torch.float32
                return operator(*args, **kwargs)
            narrow = name in _WIDEST and all(tensor.dtype != torch.float32 for tensor in eligible)
            lowered = name in _LOWERED or narrow
            dtype = torch.get_autocast_dtype(self.device_type) if lowered else torch.float32
            cast = functools.partial(self._cast, dtype)
            # GCC evaluates the casts of a call's arguments from the last to the first.
            return operator(*map_tensors(cast, args[::-1])[::-1], **map_tensors(cast, kwargs))

    def _cast(self, dtype: torch.dtype, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor in ``dtype``, as ``cached_cast`` does.

        A trainable fp32 weight is cast once, and the copy is kept until autocast ends.
        """
        if not _eligible(tensor) or tensor.dtype == dtype:
            return tensor
        weight = tensor.dtype == torch.float32 and tensor.requires_grad and tensor.is_leaf
        if not weight or compat.is_view(tensor) or not torch.is_autocast_cache_enabled():
            return tensor.to(dtype)
        if tensor not in self.weights:
            self.weights[tensor] = tensor.to(dtype)
        return self.weights[tensor]


def _eligible(tensor: torch.Tensor) -> bool:
    return tensor.is_meta and tensor.is_floating_point() and tensor.dtype != torch.float64


@contextlib.contextmanager
def device_autocast(tracer: Tracer) -> Iterator[None]:
    """Make ``torch.autocast`` act on meta tensors, given the target's device type or "meta"."""
    policy_device = "cpu" if tracer.on_cpu else "cuda"
    state = _Autocast(policy_device)
    aliases = {"meta", tracer.hardware.torch_device.partition(":")[0]}
    enable: Callable[..., None] = torch.set_autocast_enabled
    original_init: Callable[..., None] = torch.autocast.__init__
    clear = torch.clear_autocast_cache

    def redirected(function: Callable[..., object]) -> Callable[..., object]:
        return lambda *args: function(*(policy_device if arg in aliases else arg for arg in args))

    @functools.wraps(original_init)  # dynamo reads the signature
    def initialise(self: torch.autocast, device_type: str, *args: object, **kwargs: object) -> None:
        original_init(
            self, policy_device if device_type in aliases else device_type, *args, **kwargs
        )

    def set_enabled(*args: object) -> None:
        enable(*args)
        compat.set_key(compat.AUTOCAST_KEY, torch.is_autocast_enabled(policy_device))

    def clear_cache() -> None:
        clear()
        state.weights.clear()

    replacements = {
        "torch:autocast.__init__": initialise,
        "torch:set_autocast_enabled": set_enabled,
        "torch:clear_autocast_cache": clear_cache,
        "torch:is_autocast_enabled": redirected(torch.is_autocast_enabled),
        "torch:get_autocast_dtype": redirected(torch.get_autocast_dtype),
        "torch:amp.is_autocast_available": redirected(torch.amp.is_autocast_available),
        "torch:cuda.amp.common.amp_definitely_not_available": lambda: tracer.on_cpu,
    }
    operators = compat.operators_with_kernel(f"Autocast{policy_device.upper()}")
    kernels = {operator: functools.partial(state.run, operator) for operator in operators}
    with contextlib.ExitStack() as stack:
        stack.enter_context(compat.kernels_at(compat.AUTOCAST_KEY, kernels))
        stack.callback(compat.set_key, compat.AUTOCAST_KEY, False)
        stack.enter_context(patches.patched(replacements))
        yield
