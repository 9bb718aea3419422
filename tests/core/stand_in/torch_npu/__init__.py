"""A stand-in for torch_npu: one card of 1 GiB, whose tensors are the CPU's.

Names, signatures and messages follow ``torch_npu/npu/`` and ``NPUCachingAllocator.cpp`` in
Ascend/pytorch at 9e73e708a.
"""

import sys
import types
import weakref

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

TOTAL = 2**30
state = types.SimpleNamespace(live=0, peak=0, limit=TOTAL, sizes={})


def _on_cpu(value):
    named = isinstance(value, str | torch.device) and str(value).startswith("npu")
    return torch.device("cpu") if named else value


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.device:
            return func(*args, **kwargs or {})
        return func(*map(_on_cpu, args), **tree_map(_on_cpu, kwargs or {}))


def _release(key):
    state.live -= state.sizes.pop(key)


class _Count(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_cpu:
                storage = tensor.untyped_storage()
                if (key := storage._cdata) not in state.sizes:
                    if state.live + storage.nbytes() > state.limit:
                        size = f"{storage.nbytes() / 2**20:.2f} MiB"
                        raise RuntimeError(f"NPU out of memory. Tried to allocate {size} (NPU 0; ")
                    state.sizes[key] = storage.nbytes()
                    state.live += storage.nbytes()
                    state.peak = max(state.peak, state.live)
                    weakref.finalize(storage, _release, key)
        return result


def _set_fraction(fraction, device=None):
    """Only a dry run calls this, so counting starts here."""
    state.limit = fraction * TOTAL
    if not state.sizes:
        _Count().__enter__()


def _stats(device=None):
    peaks = {f"{name}_bytes.all.peak": state.peak for name in ("allocated", "reserved")}
    return {**peaks, "inactive_split_bytes.all.peak": 0}


npu = types.ModuleType("torch_npu.npu")
vars(npu).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    is_bf16_supported=lambda: False,
    device_count=lambda: 1,
    current_device=lambda: 0,
    get_device_properties=lambda device=None: types.SimpleNamespace(
        name="Ascend910A", total_memory=TOTAL
    ),
    mem_get_info=lambda device=None: (TOTAL - state.live, TOTAL),
    set_per_process_memory_fraction=_set_fraction,
    reset_peak_memory_stats=lambda device=None: setattr(state, "peak", state.live),
    memory_stats=_stats,
    _is_in_bad_fork=lambda: False,
    get_amp_supported_dtype=lambda: [torch.float16],
    **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda device=None: state.live),
    **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda _=None: state.peak),
    **dict.fromkeys(
        ("set_device", "synchronize", "empty_cache", "manual_seed_all"), lambda _=None: None
    ),
)
npu_fusion_attention = None  # transformers imports it
sys.modules[npu.__name__] = npu
_setup_privateuseone_for_python_backend(rename="npu", backend_module=npu)
_Redirect().__enter__()
