"""Private interfaces for spreading a model over several devices."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING

import torch

from ..._core import patches

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_FSDP, _DDP = "torch.distributed.fsdp._fully_shard", "torch.nn.parallel.distributed"
GATHERING = [
    f"{_FSDP}._fsdp_param_group:foreach_all_gather",
    f"{_FSDP}._fsdp_param_group:foreach_all_gather_copy_out",
]
"""The functions in which FSDP allocates whole parameters, as targets for ``patches``."""
REDUCING = [
    f"{_FSDP}._fsdp_param_group:foreach_reduce",
    f"{_DDP}:DistributedDataParallel._ddp_init_helper",
    f"{_DDP}:DistributedDataParallel._pre_forward",
]
"""Those in which FSDP and DDP allocate buckets for gradients."""


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's shard of a DTensor, or else the tensor itself."""
    part: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def fake_store() -> Store:
    """Return a store for the ``fake`` process group.

    The imports also register that backend, and meta kernels for the collectives.
    """
    importlib.import_module("torch.distributed._tools.fake_collectives")
    fake_pg = importlib.import_module("torch.testing._internal.distributed.fake_pg")
    store: Store = fake_pg.FakeStore()
    return store


def meta_sharding_patches() -> dict[str, object]:
    """Return the replacement of each function that stops sharding on meta.

    FSDP rejects parameters on the meta device, and DDP compares values across ranks.
    """
    return {
        f"{_FSDP}._fsdp_collectives:record_grad_output_stream": lambda *args: None,
        f"{_FSDP}._fsdp_param_group:FSDPParamGroup._validate_no_meta_params": lambda self: None,
        f"{_FSDP}._fully_shard:_get_device_from_mesh": lambda mesh: torch.device("meta"),
        f"{_FSDP}._fsdp_param:_chunk_with_empty": _first_chunk,
        f"{_DDP}:_verify_param_shape_across_processes": lambda *args: None,
    }


def _first_chunk(tensor: torch.Tensor, ranks: int, dim: int) -> list[torch.Tensor]:
    """Return only rank 0's chunk. It reads no other, and making every rank's takes time."""
    return [tensor.narrow(dim, 0, -(-tensor.size(dim) // ranks))]


def on_group_timeout(callback: Callable[[float], object]) -> None:
    """Call back with the timeout of each process group that is made from now on, in seconds."""
    if not torch.distributed.is_available():
        return

    def make_and_report(make: Callable[..., object], *args: object, **kwargs: object) -> object:
        for value in (*args, *kwargs.values()):
            if isinstance(value, timedelta):
                callback(value.total_seconds())
        return make(*args, **kwargs)

    target = "torch.distributed.distributed_c10d:_new_process_group_helper"
    patches.patch(target, patches.around(target, make_and_report))


def transformers_device_map() -> Callable[..., dict[str, int | str]] | None:
    """Return the function behind ``device_map="auto"`` in transformers 5. Release 4 has none."""
    module = importlib.import_module("transformers.integrations.accelerate")
    return getattr(module, "_get_device_map", None)


def on_spawned_error(callback: Callable[[BaseException, int], None]) -> None:
    """Call back with the error and the index of this process, if ``spawn``'s function raises."""

    def run_and_report(
        run: Callable[..., None], function: object, index: int, *rest: object
    ) -> None:
        try:
            run(function, index, *rest)
        except SystemExit as ending:
            if ending.__context__:
                callback(ending.__context__, index)
            raise

    target = "torch.multiprocessing.spawn:_wrap"
    patches.patch(target, patches.around(target, run_and_report))
