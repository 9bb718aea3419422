"""A real dry run on several ranks, started by torch's launcher from within the worker."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .._core.files import write_atomically

Answer = Callable[[dict[str, Any]], dict[str, Any]]


def run_on_ranks(answer: Answer, request: dict[str, Any]) -> dict[str, Any] | str:
    """The reply of the first rank that failed, or else of the one that needed most.

    If there is no reply, it is the cause in words.
    """
    if sys.platform == "win32":
        return "real ranks cannot be started on Windows; use --fitcheck-probe=simulate"
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    count = request["workload"]["gpus"]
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
        shared = {**request, "free_ram": request["free_ram"] // count}
        try:
            elastic_launch(config, _rank)(answer, shared, folder)
        except ChildFailedError as error:
            rank, failure = min(error.failures.items(), key=lambda item: item[1].exitcode)
            if failure.exitcode < 0 and failure.signal_name() != "SIGTERM":
                return f"rank {rank} died of {failure.signal_name()}, and the others were ended"
        replies = [json.loads(path.read_bytes()) for path in sorted(Path(folder).glob("*.json"))]
    for reply in replies:
        if reply["result"]["outcome"] != "ok":
            return dict(reply)
    if len(replies) < count:
        return "a rank exited with no answer, and the others were ended"
    return dict(max(replies, key=lambda reply: reply["result"]["memory"]["required_bytes"]))


def _rank(answer: Answer, request: dict[str, Any], folder: str) -> None:
    import torch.distributed as dist

    rank, device = int(os.environ["LOCAL_RANK"]), request["device"]
    backend = {"cpu": "gloo", "xpu": "xccl"}.get(device["kind"], "nccl")
    store = Path(folder, "ranks").as_uri()
    dist.init_process_group(
        backend, init_method=store, rank=rank, world_size=request["workload"]["gpus"]
    )
    reply = answer({**request, "device": {**device, "index": rank}})
    result = reply["result"]
    result["message"] = result["message"] and f"on rank {rank}, {result['message']}"
    write_atomically(
        Path(folder, f"{time.time_ns()}-{rank}.json"), json.dumps(reply), durable=False
    )
    if result["outcome"] != "ok":
        os._exit(1)  # the others wait in a collective, until the launcher sees this and ends them
    dist.destroy_process_group()
