"""A real dry run on several ranks, started by torch's launcher from within the worker."""

from __future__ import annotations

import dataclasses
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from .._core import protocol
from .._core.backends import BACKENDS, module_of
from .._core.files import write_atomically
from .._core.protocol import Answer, Ask, decode, encode
from .._core.recording import Ending


def run_on_ranks(answer: Callable[[Ask], Answer], request: Ask) -> Answer:
    """Return the answer of the first rank that failed, or else of the one that needed most."""

    def lost(cause: str) -> Answer:
        return Answer(protocol.lost(request.question, cause))

    if sys.platform == "win32":
        return lost("real ranks cannot be started on Windows; use --fitcheck-probe=simulate")
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    count = protocol.step_of(request.question).workload.without_code().gpus or 1
    os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # ranks meet in files, and open no port
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=count,
            run_id="fitcheck",
            rdzv_backend="c10d",
            rdzv_endpoint=str(Path(folder, "launcher")),
            rdzv_configs={"store_type": "file"},
            local_addr="127.0.0.1",
            max_restarts=0,
            start_method="spawn",
        )
        shared = replace(request, free_ram=request.free_ram // count)
        try:
            elastic_launch(config, _rank)(answer, shared, count, folder)
        except ChildFailedError as error:
            rank, failure = min(error.failures.items(), key=lambda item: item[1].exitcode)
            if failure.exitcode < 0 and failure.signal_name() != "SIGTERM":
                return lost(
                    f"rank {rank} died of {failure.signal_name()}, and the others were ended"
                )
        replies = [
            decode(file.read_bytes(), Answer) for file in sorted(Path(folder).glob("*.json"))
        ]
    for reply in replies:
        if reply.recording.ending is not Ending.COMPLETED:
            return reply
    if len(replies) < count:
        return lost("a rank exited with no answer, and the others were ended")
    return max(
        replies, key=lambda r: r.recording.memory.required_bytes if r.recording.memory else 0
    )


def _rank(answer: Callable[[Ask], Answer], request: Ask, count: int, folder: str) -> None:
    """Join the process group, do the dry run, and write the answer to a file in ``folder``."""
    import torch.distributed as dist

    rank = int(os.environ["LOCAL_RANK"])
    device = dataclasses.replace(request.conditions.device, index=rank)
    backend = BACKENDS[device.kind].collectives if device.kind in BACKENDS else "gloo"
    if device.kind in BACKENDS:
        module_of(device.kind).set_device(rank)  # its package also registers its collectives
    store = Path(folder, "ranks").as_uri()
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=count)
    reply = answer(replace(request, conditions=replace(request.conditions, device=device)))
    if message := reply.recording.message:
        recording = dataclasses.replace(reply.recording, message=f"on rank {rank}, {message}")
        reply = replace(reply, recording=recording)
    write_atomically(Path(folder, f"{time.time_ns()}-{rank}.json"), encode(reply), durable=False)
    if reply.recording.ending is not Ending.COMPLETED:
        os._exit(1)  # the others wait in a collective, until the launcher sees this and ends them
    dist.destroy_process_group()
