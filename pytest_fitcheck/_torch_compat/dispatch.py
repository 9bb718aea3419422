"""Private interfaces of torch's dispatcher and autograd."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

_C: Any = torch._C
_KEYS = _C.DispatchKey

Operator = Any
"""One overload of an operator, such as ``torch.ops.aten.add.Tensor``."""

# Dispatch keys of two backends that torch does not ship. They sit above autograd, travel with
# it into backward and checkpoint recomputation, and stay active under ``inference_mode``.
AUTOCAST_KEY, KERNEL_KEY = "AutocastHPU", "AutocastIPU"

current_graph_task: Callable[[], int] = _C._current_graph_task_id
"""-1 outside a backward pass."""
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr

# Module attributes that decide whether optimizers use foreach and fused kernels on a device.
FOREACH_DEVICE_LISTS = [
    (importlib.import_module(module), name)
    for module, name in (
        ("torch.optim.optimizer", "_get_foreach_kernels_supported_devices"),
        ("torch.optim.optimizer", "_get_fused_kernels_supported_devices"),
        ("torch.utils._foreach_utils", "_get_foreach_kernels_supported_devices"),
    )
]
CUDA_INITIALISER = (torch.cuda, "_lazy_init")


class DispatchMode(TorchDispatchMode):
    """A mode for dry runs. It sees compiled code run, but not being compiled."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper costs time, so only runs that compile add it


def never_compiled(mode: DispatchMode) -> None:
    """Keep dynamo out of a mode's own code."""
    kind: Any = type(mode)
    guarded = torch.compiler.disable(kind.__torch_dispatch__)
    mode.__class__ = type(kind.__name__, (kind,), {"__torch_dispatch__": guarded})


def shapes_only() -> bool:
    """Whether torch is working out shapes with fake tensors of its own."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def peak_resets(device_type: str) -> list[tuple[Any, str]]:
    """The functions that every way of resetting a device's peak counters ends in."""
    names = (f"_{device_type}_resetPeakMemoryStats", "_accelerator_resetPeakStats")
    return [(_C, name) for name in names if hasattr(_C, name)]


def once_cuda_starts(action: Callable[[], None]) -> None:
    """Call ``action`` now if this process uses CUDA already, and else when it first does."""
    torch.cuda._lazy_call(action)


def exchange_card(index: int) -> int:
    """Make a card current without giving it a context, and return the card that was current."""
    return int(torch.cuda._maybe_exchange_device(index))


def cuda_names_present() -> contextlib.AbstractContextManager[object]:
    """Let a CPU build of torch import bitsandbytes' CUDA backend, which binds this function."""
    name = "_cuda_getCurrentRawStream"
    return mock.patch.object(_C, name, getattr(_C, name, None), create=True)


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def id_of_storage(storage: torch.UntypedStorage) -> int:
    return int(storage._cdata)


def has_storage(tensor: torch.Tensor) -> bool:
    """Sparse tensors, DTensors and those inside ``vmap`` have none."""
    wraps = hasattr(tensor, "__tensor_flatten__")
    return (
        not wraps
        and bool(_C._has_storage(tensor))
        and not _C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def write_count(tensor: torch.Tensor) -> int:
    """Return how often a tensor has been changed in place."""
    return int(tensor._version)


def is_unweighted_mean(loss_node: object) -> bool:
    """Return whether a loss's autograd node takes the mean, with no weight for each class."""
    mean = 1  # at::Reduction::Mean
    weight = getattr(loss_node, "_saved_weight", None)
    return getattr(loss_node, "_saved_reduction", None) == mean and weight is None


def running_node_number() -> int:
    """The creation number of the autograd node that is running, or -1."""
    node = _C._current_autograd_node()
    return -1 if node is None else int(node._sequence_nr())


def schema(operator: Operator) -> Any:
    return operator._schema


def decomposition(operator: Operator) -> Callable[..., Any] | None:
    """The C++ kernel of an operator that is made of others on every backend."""
    name, composite = operator.name(), _KEYS.CompositeImplicitAutograd
    if not _C._dispatch_has_kernel(name):
        return None
    has = _C._dispatch_has_kernel_for_dispatch_key
    if has(name, composite) and not has(name, _KEYS.CPU):
        return lambda *args, **kwargs: operator._op_dk(composite, *args, **kwargs)
    return None


def operators_with_kernel(key: str) -> list[Operator]:
    registered = _C._dispatch_get_registrations_for_dispatch_key(key)
    names = [
        name[len("aten::") :].partition(".") for name in registered if name.startswith("aten::")
    ]
    return [
        getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in names
    ]


@contextlib.contextmanager
def kernels_at(key: str, kernels: Mapping[Operator, Callable[..., Any]]) -> Iterator[None]:
    """Route operators to Python while ``key`` is active. A kernel gets the dispatch keys first."""
    _register(key, frozenset(kernels))
    _KERNELS[key] = kernels
    try:
        yield
    finally:
        del _KERNELS[key]


_KERNELS: dict[str, Mapping[Operator, Callable[..., Any]]] = {}
_LIBRARIES: dict[tuple[str, Operator], torch.library.Library] = {}


@functools.cache
def _register(key: str, operators: frozenset[Operator]) -> None:
    """Registrations stay for good. They do nothing while their key is inactive."""
    if (key, None) not in _LIBRARIES:
        _LIBRARIES[key, None] = torch.library.Library("_", "IMPL")
        _LIBRARIES[key, None].fallback(torch.library.fallthrough_kernel, key)
    library = torch.library.Library("aten", "IMPL")
    for operator in operators:
        if _LIBRARIES.setdefault((key, operator), library) is library:
            library.impl(operator, functools.partial(_route, key, operator), key, with_keyset=True)


def _route(key: str, operator: Operator, keys: Any, *args: Any, **kwargs: Any) -> Any:
    kernel = _KERNELS[key].get(operator)
    return (
        kernel(keys, *args, **kwargs) if kernel else pass_on(operator, key, keys, *args, **kwargs)
    )


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None]:
    """The device and dtype in the arguments of ``Tensor.to``."""
    device, dtype, *_ = _C._nn._parse_to(*args, **kwargs)
    return device, dtype


def sdpa_priority() -> list[int]:
    order: list[int] = _C._get_sdp_priority_order()
    return order


def set_key(key: str, active: bool) -> None:
    _C._dispatch_tls_set_dispatch_key_included(getattr(_KEYS, key), active)
    _C._dispatch_tls_set_dispatch_key_excluded(getattr(_KEYS, key), not active)


@contextlib.contextmanager
def key_active(key: str) -> Iterator[None]:
    set_key(key, True)
    try:
        yield
    finally:
        set_key(key, False)


def key_excluded(key: str) -> contextlib.AbstractContextManager[None]:
    keys = _C.DispatchKeySet(getattr(_KEYS, key))
    guard: contextlib.AbstractContextManager[None] = _C._ExcludeDispatchKeyGuard(keys)
    return guard


def pass_on(operator: Operator, key: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
    """Run the kernel below ``key``. Operators that it calls still come by ``key``."""
    if shapes_only():  # torch's Python dispatcher would send it straight back
        with key_excluded(key):
            return operator(*args, **kwargs)
    return operator.redispatch(keys.remove(getattr(_KEYS, key)), *args, **kwargs)


def outside_modes() -> contextlib.AbstractContextManager[None]:
    """Operators in this context reach no dispatch mode."""
    guard: contextlib.AbstractContextManager[None] = _C._DisableTorchDispatch()
    return guard
