"""Simulate rank 0 of a distributed job, with no other process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import nn

from ...._core import patches
from ...._core.errors import Undecidable
from ...._core.workload import Workload, has_ranks
from ...._ml import torch_compat as compat
from ...._ml.tracing.tracker import Tracker
from .streams import device_module

_MAX_RANKS = 65_536


@contextlib.contextmanager
def fake_group(workload: Workload) -> Iterator[None]:
    """Join torch's fake process group as rank 0, if the workload has ranks.

    Its collectives allocate but move nothing. Raise ``Undecidable`` for too many ranks.
    """
    if not has_ranks(workload):
        yield
        return
    if (workload.gpus or 1) > _MAX_RANKS:
        raise Undecidable(
            f"gpus={workload.gpus} is over the {_MAX_RANKS:,} ranks that are simulated"
        )
    store = compat.fake_store()
    dist.init_process_group("fake", rank=0, world_size=workload.gpus or 1, store=store)
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def fake_cluster(workload: Workload, tracker: Tracker) -> Iterator[None]:
    """Enter a ``fake_group``, and patch FSDP and DDP to accept meta tensors."""
    with contextlib.ExitStack() as stack:
        if has_ranks(workload):
            # FSDP and device meshes ask ``torch.<device type>`` for streams.
            stack.enter_context(patches.patched({"torch:meta": device_module(tracker)}))
            stack.enter_context(patches.patched(compat.meta_sharding_patches()))
        stack.enter_context(fake_group(workload))
        yield


def replicate_alone(model: nn.Module) -> nn.Module:
    """Wrap the model in DDP, with a hook that skips the all-reduce.

    DDP still allocates its buckets. Reducing them allocates nothing, and needs other ranks.
    """

    def reduced(state, bucket):  # type: ignore[no-untyped-def] # DDP refuses postponed annotations
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    replica = nn.parallel.DistributedDataParallel(model)
    replica.register_comm_hook(None, reduced)
    return replica
