"""The simulator's speed, beside torch's MemTracker: python benchmarks/speed.py"""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from transformers import AutoModelForCausalLM, LlamaConfig

from pytest_fitcheck import Workload
from pytest_fitcheck._control.checker import CheckerSettings, make_checker
from pytest_fitcheck._control.prober import host_worker

# Hidden size, MLP size, layers and heads of the Llama 3.1 models.
SHAPES = {
    "8B": (4096, 14336, 32, 32),
    "70B": (8192, 28672, 80, 64),
    "405B": (16384, 53248, 126, 128),
}
TOKENS = 2048
WORKER = host_worker()


def llama(size: str) -> LlamaConfig:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    shape = dict(zip(names, SHAPES[size], strict=True))
    return LlamaConfig(**shape, num_key_value_heads=8, vocab_size=128256, dtype="bfloat16")


def timed(work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def simulation(size: str, rounds: int = 5, **fields: Any) -> float:
    """The median of some round trips to a started worker, with no trace or result reused."""
    workload = Workload(llama(size), **fields)

    def once() -> None:
        checker = make_checker(CheckerSettings(probe="simulate"), worker=WORKER)
        result = checker.probe(workload, checker.machine.named_target(f"{workload.gpus or 1}xh200"))
        assert result.memory is not None, result.message

    return sorted(timed(once) for _ in range(rounds))[rounds // 2]


def mem_tracker() -> None:
    with FakeTensorMode():
        model = AutoModelForCausalLM.from_config(llama("8B")).train()
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        ids = torch.randint(0, 1000, (1, TOKENS))
        tracker = MemTracker()
        tracker.track_external(model, optimizer, ids)
        with tracker:
            for _ in range(2):
                optimizer.zero_grad()
                model(ids, labels=ids, use_cache=False).loss.backward()
                optimizer.step()
                tracker.reset_mod_stats()


def main() -> None:
    simulation("8B", seq_len=2)  # starts the worker
    train = {size: simulation(size, mode="train", seq_len=TOKENS) for size in SHAPES}
    workers = psutil.Process().children()
    resident = max(peak_resident(worker) for worker in workers)
    short, long = (simulation("8B", mode="generate", new_tokens=n) for n in (32, TOKENS))
    WORKER.close()
    peer = timed(mem_tracker)
    print(f"8B, two training steps: {train['8B']:.2f} s; MemTracker {peer:.1f} s", end="")
    print(f" ({peer / train['8B']:.1f} times as long)")
    print(f"70B: {train['70B']:.2f} s ({train['70B'] / train['8B']:.2f} times the 8B's)")
    print(f"405B: {train['405B']:.2f} s, worker's peak RAM {resident / 2**20:.0f} MiB")
    print(f"generating 32 tokens: {short:.2f} s; {TOKENS}: {long:.2f} s ({long / short:.2f} times)")


def peak_resident(process: psutil.Process) -> int:
    """Linux keeps a high-water mark. Elsewhere the present size has to do."""
    try:
        with open(f"/proc/{process.pid}/status", encoding="ascii") as status:  # noqa: PTH123
            return next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
    except OSError:
        return process.memory_info().rss


if __name__ == "__main__":
    main()
