"""A plan with nothing cached, under two probes: python benchmarks/cold_plan.py"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Hidden size, MLP size, layers and heads of the Llama 3 models.
SHAPES = {
    "1B": (2048, 8192, 16, 32),
    "3B": (3072, 8192, 28, 24),
    "8B": (4096, 14336, 32, 32),
    "70B": (8192, 28672, 80, 64),
}
CASES = {
    "full_1b": '"1B", mode="train", precision="bf16-mixed", batch_size=8, seq_len=1024',
    "lora_3b": '"3B", lora=16, precision="fp16", batch_size=8, seq_len=1024',
    "qlora_8b": '"8B", lora=16, precision="nf4", batch_size=4, seq_len=2048',
    "generate_8b": '"8B", mode="generate", batch_size=8, seq_len=1024, new_tokens=256',
    "qlora_70b": '"70B", lora=16, precision="nf4", batch_size=2, seq_len=1024',
}


def write_suite(folder: Path) -> None:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    for size, shape in SHAPES.items():
        config = dict(zip(names, shape, strict=True), model_type="llama", num_key_value_heads=8)
        config |= {"vocab_size": 128256, "torch_dtype": "bfloat16"}
        (folder / size).mkdir()
        (folder / size / "config.json").write_text(json.dumps(config))
    tests = (
        f"@pytest.mark.fits({mark})\ndef test_{name}(fit): pass" for name, mark in CASES.items()
    )
    (folder / "test_plan.py").write_text("\n".join(["import pytest", *tests]))


def plan(folder: Path, probe: str) -> float:
    """Return the seconds that a plan takes."""
    command = [sys.executable, "-m", "pytest", "-pno:cacheprovider", "-pno:randomly"]
    command += ["--fitcheck-plan", "--fitcheck-target=t4,l4,a100-80gb", f"--fitcheck-probe={probe}"]
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        write_suite(folder := Path(name))
        for probe in ("simulate", "auto"):
            print(f"{probe}: {plan(folder, probe):.1f} s", flush=True)


if __name__ == "__main__":
    main()
