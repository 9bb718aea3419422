"""The cost of assert_finite on a distilgpt2 training step: python benchmarks/finite_check.py"""

from __future__ import annotations

import contextlib
import statistics
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch

from pytest_fitcheck import Watch, Workload, load

ROUNDS, BATCH, TOKENS = 15, 2, 128


def main() -> None:
    warnings.simplefilter("ignore")
    model = load(Workload("distilbert/distilgpt2", mode="train"))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    ids = torch.randint(1000, 2000, (BATCH, TOKENS), device=model.device)

    @contextlib.contextmanager
    def finite_check() -> Iterator[None]:
        watch = Watch(Path.cwd, lambda event: False)
        watch.assert_finite(model)
        yield
        assert not watch.alerts
        watch._close()

    def seconds(context: contextlib.AbstractContextManager[object]) -> float:
        with context:
            start = time.perf_counter()
            optimizer.zero_grad()
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            loss.item()
            return time.perf_counter() - start

    ways = (contextlib.nullcontext, finite_check, torch.autograd.detect_anomaly)
    rounds = [[seconds(way()) for way in ways] for _ in range(ROUNDS + 1)][1:]
    bare, ours, anomaly = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"step {bare:.2f} s; assert_finite {ours / bare - 1:+.1%}; "
        f"detect_anomaly {anomaly / bare - 1:+.1%}"
    )


if __name__ == "__main__":
    main()
