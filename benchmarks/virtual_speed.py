"""The virtual GPU's time and RAM, beside meta's time: python benchmarks/virtual_speed.py"""

from __future__ import annotations

import statistics

import psutil
from speed import TOKENS, llama, peak_resident, timed

from pytest_fitcheck import Workload, check

ROUNDS = 7


def round_trip(probe: str, tokens: int) -> float:
    """Time one dry run in a started worker. check() reuses no trace and no result."""
    workload = Workload(llama("8B"), mode="train", seq_len=tokens, heal=False)

    def once() -> None:
        decision = check(workload, target="h200", probe=probe)
        assert decision.verdict == "fits", decision.reason

    return timed(once)


def main() -> None:
    start = round_trip("virtual", 2)
    workers = psutil.Process().children()
    round_trip("simulate", 2)
    turns = [[round_trip(p, TOKENS) for p in ("simulate", "virtual")] for _ in range(ROUNDS)]
    meta, virtual = map(statistics.median, zip(*turns, strict=True))
    resident = max(map(peak_resident, workers))
    print(f"8B, two AdamW steps at {TOKENS} tokens: meta {meta:.2f} s, virtual {virtual:.2f} s")
    print(f"virtual takes {virtual / meta:.2f} times as long; its first answer took {start:.1f} s")
    print(f"the virtual worker's peak RAM: {resident / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
