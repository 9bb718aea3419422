"""Private interfaces for running Python around torch's kernels, on the virtual GPU."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._core import patches
from ..._core.after_import import after_import
from .dispatch import Operator

_C: Any = torch._C  # its stubs are incomplete, and differ between the supported releases
_CPU = torch.device("cpu")
_SHARED = ("aten::copy_", "aten::ldexp.Tensor", "aten::ldexp.out", "aten::ldexp_")
_SET_BAD_FORK = "_ZN5torch5utils22set_device_in_bad_forkEN3c1010DeviceTypeEb"
_CUDA, _HARD_PAUSE = 1, 2  # c10::DeviceType::CUDA, and omp_pause_hard

Kernel = Callable[..., object]
"""A function that takes the dispatch keys, and then the operator's arguments."""

without_torch_function: Callable[[], contextlib.AbstractContextManager[None]] = (
    _C.DisableTorchFunction
)


def operators_for(key: str) -> list[Operator]:
    """Return the operators that have a kernel for ``"CUDA"`` or for ``"CPU"``.

    ``copy_`` and ``ldexp`` are among them, though all backends share their kernels.
    """
    found = []
    for name in dict.fromkeys([*_C._dispatch_get_registrations_for_dispatch_key(key), *_SHARED]):
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        with contextlib.suppress(AttributeError):  # it has a kernel, but no schema yet
            found.append(
                getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
            )
    return found


def once_kernels_are_registered(callback: Callable[[], None]) -> None:
    """Call back when torch has registered its kernels in Python too, such as Triton's for bmm."""
    if importlib.util.find_spec("torch._native"):
        after_import("torch._native", lambda module: callback())
    else:
        callback()


def override_kernel(operator: Operator, key: str, wrap: Callable[[Kernel], Kernel]) -> None:
    """Replace an operator's kernel for a backend with ``wrap(kernel)``, for the process's life."""
    kernel = wrap(torch.library.get_kernel(operator, key).call_boxed)
    library = _library(operator.namespace)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of every override
        library.impl(operator, kernel, key, with_keyset=True, allow_override=True)


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "IMPL")


def unwrapped(operator: Operator) -> Callable[..., object]:
    """Return an operator's own function, which saves a call in Python."""
    function: Callable[..., object] = operator._op
    return function


def with_out(operator: Operator) -> Callable[..., object] | None:
    """Return the overload that takes the same arguments, and a tensor ``out`` for its result."""
    wanted = [
        *((each.name, str(each.type)) for each in operator._schema.arguments),
        ("out", "Tensor"),
    ]
    packet = operator.overloadpacket
    for other in (getattr(packet, name) for name in packet.overloads()):
        if [(each.name, str(each.type)) for each in other._schema.arguments] == wanted:
            return unwrapped(other)
    return None


def takes_numbers(operator: Operator) -> bool:
    """Return whether Python may pass a number where the operator's schema has a tensor."""
    return bool(_C._should_allow_numbers_as_tensors(operator._opname))


def hide_from_dynamo(function: Callable[..., object]) -> None:
    """Keep dynamo out of a function and all that it calls, without importing dynamo."""
    frames = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def in_one_thread(kernel: Kernel, /, *args: object, **kwargs: object) -> object:
    """Call a kernel with ``at::parallel_for`` in this thread. ``set_num_threads`` drops caches."""
    if (count := torch.get_num_threads()) == 1:
        return kernel(*args, **kwargs)
    _openmp().omp_set_num_threads(1)
    try:
        return kernel(*args, **kwargs)
    finally:
        _openmp().omp_set_num_threads(count)


@functools.cache
def _openmp() -> ctypes.CDLL:
    return ctypes.PyDLL(_C.__file__)  # its symbols include those of the libraries that it needs


def stop_threads() -> None:
    """End OpenMP's idle threads, for which a fork of this process would wait."""
    _openmp().omp_pause_resource_all(_HARD_PAUSE)


def can_use_cuda_in_forks() -> bool:
    """Return whether this build has what ``stop_threads`` and ``use_cuda_in_this_fork`` call."""
    return all(hasattr(_openmp(), name) for name in (_SET_BAD_FORK, "omp_pause_resource_all"))


def use_cuda_in_this_fork() -> None:
    """Let torch use its virtual cards, whose whole state a fork inherits."""
    ctypes.PYFUNCTYPE(None, ctypes.c_int8, ctypes.c_bool)((_SET_BAD_FORK, _openmp()))(_CUDA, False)


def watch_device_properties(callback: Callable[[str], None]) -> None:
    """Call back with the name of each attribute that is read of a card's properties."""
    kind = _C._CudaDeviceProperties

    def watched(name: str, read: Callable[[object], object]) -> Callable[[object], object]:
        def get(properties: object) -> object:
            callback(name)
            return read(properties)

        hide_from_dynamo(get)
        return get

    for name, attribute in list(vars(kind).items()):
        if isinstance(attribute, property):
            setattr(kind, name, property(watched(name, attribute.__get__)))
    kind.__repr__ = watched("__repr__", kind.__repr__)


def below_autograd() -> contextlib.AbstractContextManager[None]:
    """Send operators straight to their kernels, unseen by autograd, autocast and any mode."""
    guard: contextlib.AbstractContextManager[None] = _C._ExcludeDispatchKeyGuard(_keys_above())
    return guard


@functools.cache
def _keys_above() -> object:
    """Return the keys that four guards exclude, since one guard is entered quicker."""
    usual = _C._dispatch_tls_local_include_set()
    with (
        _C._ForceDispatchKeyGuard(usual, _C.DispatchKeySet(_C.DispatchKey.Undefined)),
        _C._AutoDispatchBelowADInplaceOrView(),
        _C._DisableAutocast(),
        _C._DisableTorchDispatch(),
        _C._DisableFuncTorch(),
    ):
        return _C._dispatch_tls_local_exclude_set()


def host_tensor(
    address: int, size: int, dtype: torch.dtype, shape: Sequence[int], stride: Sequence[int]
) -> torch.Tensor:
    """Return a CPU tensor over the ``size`` bytes at an address."""
    storage = _C._construct_storage_from_data_pointer(address, _CPU, size)
    return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, 0, shape, stride)


def host_view(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Return a CPU tensor over the ``size`` bytes that a tensor spans on the virtual GPU.

    It never asks for the tensor's storage: autograd counts the references to one.
    """
    view = host_tensor(tensor.data_ptr(), size, tensor.dtype, tensor.shape, tensor.stride())
    if tensor.is_conj() or tensor.is_neg():
        _C._set_conj(view, tensor.is_conj())
        _C._set_neg(view, tensor.is_neg())
    return view


def card_view(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a tensor on a virtual card over a CPU tensor's bytes, which takes no memory."""
    storage = _C._construct_storage_from_data_pointer(tensor.data_ptr(), device, tensor.nbytes)
    view = torch.empty(0, dtype=tensor.dtype, device=device)
    return view.set_(storage, 0, tensor.shape, tensor.stride())


def intercept_checkpoints(
    writer: Callable[[object], object], reader: Callable[[object], object]
) -> None:
    """Wrap the archives that ``torch.save`` and ``torch.load`` use, for the life of the process.

    A load with ``mmap=True`` uses ``reader`` too.
    """
    save, load = map(patches.original, ["torch.serialization:_save", "torch.serialization:_load"])

    def loading(archive: object, *args: object, **options: object) -> object:
        return load(reader(archive), *args, **{**options, "overall_storage": None})

    patches.patch("torch.serialization:_load", loading)
    patches.patch(
        "torch.serialization:_save", lambda value, file, *args: save(value, writer(file), *args)
    )


def is_in_backward() -> bool:
    """Return whether this thread is running a node of a backward pass."""
    return bool(_C._current_graph_task_id() != -1)


def graph_node() -> int:
    """Return the number of the node that a backward pass is running, or else of the newest one."""
    node = _C._current_autograd_node()
    return int(node._sequence_nr() if node else _C._autograd._get_sequence_nr() - 1)


def choose_attention(*args: object, **kwargs: object) -> int:
    """Return the backend that ``scaled_dot_product_attention`` would take for its arguments."""
    return int(vars(torch)["_fused_sdp_choice"](*args, **kwargs))
