"""The batch search against a scan: python benchmarks/batch_search.py FOLDER_OF_CONFIG_FOLDERS

The scan tries every batch from 1 upwards, and stops after five failures in a row.
"""

from __future__ import annotations

import statistics
import sys
from pathlib import Path

from pytest_fitcheck import Workload, find_batch_size
from pytest_fitcheck._control.checker import Checker, CheckerSettings, make_checker

TRAIN = {"mode": "train", "seq_len": 512}
CASES = [
    ("distilbert--distilgpt2", "t4", {"mode": "train", "seq_len": 256}),
    ("openai-community--gpt2", "t4", TRAIN),
    ("google-bert--bert-base-uncased", "t4", {**TRAIN, "precision": "fp16-mixed"}),
    ("distilbert--distilbert-base-uncased", "l4", TRAIN),
    ("google-t5--t5-small", "t4", TRAIN),
    ("JackFram--llama-160m", "t4", {"seq_len": 512}),
    ("meta-llama--Llama-3.2-1B", "a100-40gb", TRAIN),
    ("Qwen--Qwen2.5-1.5B", "l4", {"seq_len": 2048}),
    ("TinyLlama--TinyLlama-1.1B-Chat-v1.0", "l4", {**TRAIN, "lora": 8}),
    (
        "meta-llama--Llama-3.1-8B",
        "l4",
        {**TRAIN, "precision": "qlora4bit", "gradient_checkpointing": True},
    ),
]


def scan(checker: Checker, workload: Workload, card: str) -> int:
    target, largest = checker.machine.named_target(card), 0
    budget = checker.settings.limits.budget(target.capacity_bytes)
    for size in range(1, 1025):
        if checker.probe(workload.replace(batch_size=size), target).memory.required_bytes <= budget:
            largest = size
        elif size >= largest + 5:
            break
    return largest


def main(folder: Path) -> None:
    checker, traces, same = make_checker(CheckerSettings()), [], 0
    for name, card, fields in CASES:
        workload = Workload(folder / name, **fields)
        plan, scanned = find_batch_size(workload, target=card), scan(checker, workload, card)
        traces.append(1 + len(plan.tried))  # the prediction takes one
        same += plan.batch_size == scanned
        print(
            f"{name:<40}search {plan.batch_size:>4}  scan {scanned:>4}  traces {traces[-1]}",
            flush=True,
        )
    checker.prober.close()
    print(f"{same} of {len(CASES)} equal, {statistics.mean(traces):.1f} traces on average")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
