"""Private interfaces for spreading a model over several devices."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store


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


def meta_sharding_patches() -> list[tuple[object, str, object]]:
    """Return the owner, name and replacement of each function that stops sharding on meta.

    FSDP rejects parameters on the meta device, and DDP compares values across ranks.
    """
    package = "torch.distributed.fsdp._fully_shard"
    group = importlib.import_module(f"{package}._fsdp_param_group").FSDPParamGroup
    entry = importlib.import_module(f"{package}._fully_shard")
    parameter = importlib.import_module(f"{package}._fsdp_param")
    ddp = importlib.import_module("torch.nn.parallel.distributed")
    collectives = importlib.import_module(f"{package}._fsdp_collectives")
    newer = [(collectives, "record_grad_output_stream", lambda *args: None)]  # a no-op on CUDA
    return [
        *(patch for patch in newer if hasattr(*patch[:2])),
        (group, "_validate_no_meta_params", lambda self: None),
        (entry, "_get_device_from_mesh", lambda mesh: torch.device("meta")),
        (parameter, "_chunk_with_empty", _first_chunk),
        (ddp, "_verify_param_shape_across_processes", lambda *args: None),
    ]


def _first_chunk(tensor: torch.Tensor, ranks: int, dim: int) -> list[torch.Tensor]:
    """Return only rank 0's chunk. It reads no other, and making every rank's takes time."""
    return [tensor.narrow(dim, 0, -(-tensor.size(dim) // ranks))]


def transfer_functions() -> dict[str, list[tuple[object, str]]]:
    """Return the owner and name of each function that allocates for FSDP's or DDP's collectives.

    Those under ``gather`` make whole parameters, and those under ``reduce`` gradient buckets.
    """
    group = importlib.import_module("torch.distributed.fsdp._fully_shard._fsdp_param_group")
    ddp = torch.nn.parallel.DistributedDataParallel
    return {
        "gather": [(group, "foreach_all_gather"), (group, "foreach_all_gather_copy_out")],
        "reduce": [(group, "foreach_reduce"), (ddp, "_ddp_init_helper"), (ddp, "_pre_forward")],
    }


def on_group_timeout(callback: Callable[[float], object]) -> None:
    """Call back with the timeout of each process group that is made from now on, in seconds."""
    if not torch.distributed.is_available():
        return
    module = vars(torch.distributed.distributed_c10d)
    make = module["_new_process_group_helper"]

    @functools.wraps(make)
    def make_and_report(*args: object, **kwargs: object) -> object:
        for value in (*args, *kwargs.values()):
            if isinstance(value, timedelta):
                callback(value.total_seconds())
        return make(*args, **kwargs)

    module["_new_process_group_helper"] = make_and_report


def transformers_device_map() -> Callable[..., dict[str, int | str]] | None:
    """Return the function behind ``device_map="auto"`` in transformers 5. Release 4 has none."""
    module = importlib.import_module("transformers.integrations.accelerate")
    return getattr(module, "_get_device_map", None)


def on_spawned_error(callback: Callable[[BaseException, int], None]) -> None:
    """Call back with the error and the index of this process, if ``spawn``'s function raises."""
    module = vars(importlib.import_module("torch.multiprocessing.spawn"))
    run = module["_wrap"]

    @functools.wraps(run)
    def run_and_report(function: object, index: int, *rest: object) -> None:
        try:
            run(function, index, *rest)
        except SystemExit as ending:
            if ending.__context__:
                callback(ending.__context__, index)
            raise

    module["_wrap"] = run_and_report
