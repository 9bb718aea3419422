"""A plan with nothing cached, beside an earlier release: python benchmarks/cold_plan.py CHECKOUT

CHECKOUT is a clone at the release to compare with. Without one, only this tree is timed.
"""

from __future__ import annotations

import json
import os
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
HERE = Path(__file__).resolve().parent.parent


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


def plan(folder: Path, source: Path, probe: str) -> tuple[float, list[tuple[object, ...]]]:
    """Return the seconds that a plan takes with the fitcheck in ``source``, and its verdicts."""
    command = [sys.executable, "-m", "pytest", "-pno:cacheprovider", "-pno:randomly"]
    command += ["--fitcheck-plan", "--fitcheck-target=t4,l4,a100-80gb", f"--fitcheck-probe={probe}"]
    environment = {**os.environ, "PYTHONPATH": str(source)}
    start = time.perf_counter()
    subprocess.run(
        [*command, "--fitcheck-json=plan.json"],
        cwd=folder,
        env=environment,
        check=True,
        capture_output=True,
    )
    seconds, cases = time.perf_counter() - start, json.loads((folder / "plan.json").read_text())
    return seconds, [(c["nodeid"], c["target"], c["verdict"], c["changes"]) for c in cases["cases"]]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        write_suite(folder := Path(name))
        seconds, verdicts = plan(folder, HERE, "simulate")
        print(f"simulate: {seconds:.1f} s", flush=True)
        for checkout in sys.argv[1:]:
            before, earlier = plan(folder, Path(checkout).resolve(), "simulate")
            print(f"the earlier release: {before:.1f} s ({before / seconds:.2f} times as long)")
            differing = [pair for pair in zip(earlier, verdicts, strict=True) if pair[0] != pair[1]]
            print(f"{len(differing)} of {len(verdicts)} verdicts differ", *differing, sep="\n")
        print(f"auto: {plan(folder, HERE, 'auto')[0]:.1f} s")


if __name__ == "__main__":
    main()
