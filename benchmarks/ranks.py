"""Llama 70B under FSDP on 64 and on 1,024 simulated ranks: python benchmarks/ranks.py"""

from __future__ import annotations

import psutil
from speed import WORKER, peak_resident, simulation

FIELDS = {"mode": "train", "seq_len": 2048, "parallel": "fsdp", "gradient_checkpointing": True}


def main() -> None:
    simulation("8B", rounds=1, seq_len=2, parallel="fsdp", gpus=2)  # starts the worker
    few, many = (simulation("70B", gpus=ranks, **FIELDS) for ranks in (64, 1024))
    resident = max(map(peak_resident, psutil.Process().children()))
    WORKER.close()
    print(f"64 ranks: {few:.1f} s; 1,024 ranks: {many:.1f} s ({many / few:.2f} times)")
    print(f"worker's peak RAM: {resident / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
