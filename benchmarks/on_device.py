"""Simulated against measured on this machine's device: python benchmarks/on_device.py ROWS.jsonl

It downloads nothing: the model is a Llama shape with random weights.
"""

from __future__ import annotations

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

from transformers import LlamaConfig

from pytest_fitcheck import Workload, check, profile_hardware
from pytest_fitcheck._core.files import write_atomically

SETTINGS: list[dict[str, Any]] = [
    {"precision": "fp16"},
    {"precision": "nf4"},
    {"precision": "fp16", "mode": "generate"},
    {"precision": "fp16", "mode": "generate", "new_tokens": 256},
    {"precision": "fp32", "mode": "train"},
    {"precision": "bf16", "mode": "train"},
    {"precision": "fp16", "mode": "train", "attention": "eager"},
    {"precision": "fp16-mixed", "mode": "train", "gradient_checkpointing": True},
    {"precision": "bf16", "mode": "train", "optimizer": "adamw_8bit", "grad_accum": 2},
    {"precision": "nf4", "lora": 16, "gradient_checkpointing": True, "double_quant": True},
    {"precision": "int8", "lora": 16},
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--width", type=int, default=1024, help="hidden size, a multiple of 128")
    parser.add_argument("--tokens", type=int, default=1024)
    options = parser.parse_args()
    shape = {
        "hidden_size": options.width,
        "intermediate_size": 3 * options.width,
        "num_hidden_layers": 4,
        "num_attention_heads": options.width // 64,
        "num_key_value_heads": options.width // 128,
    }
    hardware, rows, errors = profile_hardware(), [], []
    for fields in SETTINGS:
        workload = Workload(LlamaConfig(**shape), seq_len=options.tokens, heal=False, **fields)
        simulated, measured = (check(workload, probe=how) for how in ("simulate", "real"))
        row = {"device": hardware.name, "versions": hardware.versions, "config": shape}
        rows.append(row | {"simulated": simulated.describe(), "measured": measured.describe()})
        write_atomically(options.output, "".join(json.dumps(row) + "\n" for row in rows))
        if simulated.peak_allocated_bytes and measured.verdict == "fits":
            errors.append(simulated.peak_allocated_bytes / (measured.peak_allocated_bytes or 1) - 1)
            print(f"{errors[-1]:+8.2%}  {fields}")
        else:
            print(f"       -  {fields}: {measured.reason}")
    if sizes := [abs(error) for error in errors]:
        median = statistics.median(sizes)
        print(f"{hardware.name}, peak allocated: median error {median:.2%}, worst {max(sizes):.2%}")


if __name__ == "__main__":
    main()
