"""Private interfaces of a card's caching allocator. ``backend`` is ``torch.cuda`` or its like."""

from __future__ import annotations

from types import ModuleType

import torch


def record_allocations(backend: ModuleType, limit: int | None) -> bool:
    """Start a history of at most ``limit`` events, or stop it if ``limit`` is None.

    Return whether the allocator can keep a history.
    """
    try:
        if limit is None:
            backend.memory._record_memory_history(None)
        else:
            backend.memory._record_memory_history(
                "all", context=None, stacks="python", max_entries=limit, clear_history=True
            )
    except (AttributeError, RuntimeError):  # an older XPU backend, or cudaMallocAsync
        return False
    return True


def allocator_events(backend: ModuleType) -> list[tuple[str, int, int, int]]:
    """Return the action, the address, the size and the stream of each event in the history."""
    events = backend.memory._snapshot()["device_traces"][backend.current_device()]
    return [(each["action"], each.get("addr", 0), each["size"], each["stream"]) for each in events]


def allocations_so_far(backend: ModuleType) -> int:
    """Return how many allocations the current card has served."""
    return int(backend.memory_stats_as_nested_dict()["allocation"]["all"]["allocated"])


def drop_blas_workspaces(backend: ModuleType) -> None:
    """Free cuBLAS's workspaces, which ``empty_cache`` leaves allocated."""
    if backend is torch.cuda:
        torch._C._cuda_clearCublasWorkspaces()
