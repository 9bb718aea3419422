"""Private interfaces of torch's dispatcher and autograd."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only

from ..._core import patches

_C: Any = torch._C  # its stubs are incomplete, and differ between the supported releases
_KEYS = _C.DispatchKey

Operator: TypeAlias = torch._ops.OpOverload
"""One overload of an operator, such as ``torch.ops.aten.add.Tensor``."""
DispatchKeys: TypeAlias = torch._C.DispatchKeySet
"""The dispatch keys that an operator call has yet to pass through."""

# Dispatch keys of two backends that torch does not ship. They sit above autograd, travel with
# it into backward and checkpoint recomputation, and stay active under ``inference_mode``.
AUTOCAST_KEY, KERNEL_KEY = "AutocastHPU", "AutocastIPU"

current_graph_task: Callable[[], int] = _C._current_graph_task_id
"""Return the id of the running backward pass, or -1 outside one."""
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
"""Return the creation number that the next autograd node will get."""


class DispatchMode(TorchDispatchMode):
    """The base of dry runs' modes. It sees compiled code run, but not its compilation."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper costs time, so only runs that compile add it


def never_compiled(mode: DispatchMode) -> None:
    """Stop dynamo from tracing into this mode's ``__torch_dispatch__``."""
    kind = type(mode)
    guarded = torch.compiler.disable(kind.__torch_dispatch__)
    mode.__class__ = type(kind.__name__, (kind,), {"__torch_dispatch__": guarded})


def shapes_only() -> bool:
    """Return whether torch is working out shapes with fake tensors of its own."""
    return _C._get_dispatch_mode(_C._TorchDispatchModeKey.FAKE) is not None


def peak_resets(device_type: str) -> list[str]:
    """Return the target of each function that resets a device's peak counters, for ``patches``.

    Every public way to reset them ends in one of these.
    """
    package = getattr(torch, device_type).__name__.partition(".")[0]  # such as torch_npu
    own = f"{package}:_C._{device_type}_resetPeakMemoryStats"
    return list(filter(patches.is_present, [own, "torch:_C._accelerator_resetPeakStats"]))


def built_capabilities() -> list[int]:
    """Return those that this build has kernels for, as 75 for 7.5, without starting CUDA."""
    return [int(each) for each in re.findall(r"sm_(\d+)", vars(_C)["_cuda_getArchFlags"]() or "")]


def once_cuda_starts(action: Callable[[], None]) -> None:
    """Call ``action`` now if this process uses CUDA already, and else when it first does."""
    torch.cuda._lazy_call(action)


def exchange_card(index: int) -> int:
    """Make a card current without giving it a context, and return the card that was current."""
    return int(torch.cuda._maybe_exchange_device(index))


def cuda_names_present() -> contextlib.AbstractContextManager[object]:
    """Let a CPU build of torch import bitsandbytes' CUDA backend, which binds this function."""
    name = "_cuda_getCurrentRawStream"
    return patches.patched({f"torch:_C.{name}": getattr(_C, name, None)})


def storage_id(tensor: torch.Tensor) -> int:
    """Return a number that identifies the tensor's storage for as long as that is alive."""
    return int(tensor.untyped_storage()._cdata)


def id_of_storage(storage: torch.UntypedStorage) -> int:
    """Return the number that ``storage_id`` gives for this storage's tensors."""
    return int(storage._cdata)


def has_storage(tensor: torch.Tensor) -> bool:
    """Return whether the tensor has a storage of its own.

    Sparse tensors, DTensors and those inside ``vmap`` have none.
    """
    wraps = hasattr(tensor, "__tensor_flatten__")
    return (
        not wraps
        and bool(_C._has_storage(tensor))
        and not _C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def is_view(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is a view of another."""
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
    """Return the creation number of the autograd node that is running, or -1 if none is."""
    node = _C._current_autograd_node()
    return -1 if node is None else int(node._sequence_nr())


def schema(operator: Operator) -> torch.FunctionSchema:
    """Return the operator's schema, which describes its arguments, results and aliases."""
    return operator._schema


def decomposition(operator: Operator) -> Callable[..., object] | None:
    """Return the C++ kernel of an operator that is made of others on every backend, or None."""
    name, composite = operator.name(), _KEYS.CompositeImplicitAutograd
    if not _C._dispatch_has_kernel(name):
        return None
    has = _C._dispatch_has_kernel_for_dispatch_key
    if has(name, composite) and not has(name, _KEYS.CPU):
        return lambda *args, **kwargs: operator._op_dk(composite, *args, **kwargs)
    return None


def operators_with_kernel(key: str) -> list[Operator]:
    """Return the ATen operators that have a kernel for this dispatch key."""
    registered = _C._dispatch_get_registrations_for_dispatch_key(key)
    names = [
        name[len("aten::") :].partition(".") for name in registered if name.startswith("aten::")
    ]
    return [
        getattr(getattr(torch.ops.aten, name), overload or "default") for name, _, overload in names
    ]


@contextlib.contextmanager
def kernels_at(key: str, kernels: Mapping[Operator, Callable[..., object]]) -> Iterator[None]:
    """Route operators to Python while ``key`` is active. A kernel gets the dispatch keys first."""
    _register(key, frozenset(kernels))
    _KERNELS[key] = kernels
    try:
        yield
    finally:
        del _KERNELS[key]


_KERNELS: dict[str, Mapping[Operator, Callable[..., object]]] = {}
# A registration lasts as long as its library. ``None`` stands for the fallback of a key.
_LIBRARIES: dict[tuple[str, Operator | None], torch.library.Library] = {}


@functools.cache
def _register(key: str, operators: frozenset[Operator]) -> None:
    """Register ``_route`` for the operators, for the life of the process.

    The registrations do nothing while their key is inactive.
    """
    if (key, None) not in _LIBRARIES:
        _LIBRARIES[key, None] = torch.library.Library("_", "IMPL")
        _LIBRARIES[key, None].fallback(torch.library.fallthrough_kernel, key)
    library = torch.library.Library("aten", "IMPL")
    for operator in operators:
        if _LIBRARIES.setdefault((key, operator), library) is library:
            library.impl(operator, functools.partial(_route, key, operator), key, with_keyset=True)


def _route(
    key: str, operator: Operator, keys: DispatchKeys, *args: object, **kwargs: object
) -> object:
    kernel = _KERNELS[key].get(operator)
    if kernel:
        return kernel(keys, *args, **kwargs)
    return pass_on(operator, key, keys, *args, **kwargs)


def parse_to(*args: object, **kwargs: object) -> tuple[torch.device | None, torch.dtype | None]:
    """Return the device and the dtype that these arguments of ``Tensor.to`` ask for."""
    device, dtype, *_ = _C._nn._parse_to(*args, **kwargs)
    return device, dtype


def sdpa_priority() -> list[int]:
    """Return the ``SDPBackend`` values in the order in which torch tries them."""
    order: list[int] = _C._get_sdp_priority_order()
    return order


def set_key(key: str, active: bool) -> None:
    """Switch a dispatch key on or off for this thread."""
    _C._dispatch_tls_set_dispatch_key_included(getattr(_KEYS, key), active)
    _C._dispatch_tls_set_dispatch_key_excluded(getattr(_KEYS, key), not active)


@contextlib.contextmanager
def key_active(key: str) -> Iterator[None]:
    """Switch a dispatch key on within the context, and off after it."""
    set_key(key, True)
    try:
        yield
    finally:
        set_key(key, False)


def key_excluded(key: str) -> contextlib.AbstractContextManager[None]:
    """Return a context in which operators skip this dispatch key."""
    keys = _C.DispatchKeySet(getattr(_KEYS, key))
    guard: contextlib.AbstractContextManager[None] = _C._ExcludeDispatchKeyGuard(keys)
    return guard


def pass_on(
    operator: Operator, key: str, keys: DispatchKeys, *args: object, **kwargs: object
) -> object:
    """Run the kernel below ``key``. Operators that it calls still pass through ``key``."""
    if shapes_only():  # torch's Python dispatcher would send it straight back
        with key_excluded(key):
            return operator(*args, **kwargs)
    return operator.redispatch(keys.remove(getattr(_KEYS, key)), *args, **kwargs)


def outside_modes() -> contextlib.AbstractContextManager[None]:
    """Return a context in which operators reach no dispatch mode."""
    guard: contextlib.AbstractContextManager[None] = _C._DisableTorchDispatch()
    return guard
