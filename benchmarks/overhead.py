"""What the plugin costs a run that needs no dry run: python benchmarks/overhead.py"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import entry_points
from pathlib import Path

CONFIG = {"model_type": "gpt2", "n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 99}
SUITE = """
import pytest

@pytest.mark.parametrize("batch_size", range(1, {count} + 1))
@pytest.mark.fits(model="model", seq_len=4)
def test_empty(batch_size):
    pass
"""
# With this, a run that starts a worker fails.
NO_WORKER = """
import subprocess
def pytest_configure(): subprocess.Popen.__init__ = None
"""
OFF = ("-p", "no:fitcheck", "-o", "markers=fits")
# Other plugins pad both sides of each ratio, so it is also taken without them.
ALONE = tuple(
    f"-pno:{entry.name}" for entry in entry_points(group="pytest11") if entry.name != "fitcheck"
)


def seconds(folder: Path, *arguments: str) -> float:
    environ = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, "-m", "pytest", "-q", *arguments]
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, env=environ, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def medians(folder: Path, rounds: int, *commands: tuple[str, ...]) -> list[float]:
    """The commands take turns, so that a slow spell of the machine falls on all of them."""
    times = [[seconds(folder, *command) for command in commands] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model").mkdir()
        (folder / "model/config.json").write_text(json.dumps(CONFIG))
        for count in (1, 200, 2000):
            (folder / f"test_{count}.py").write_text(SUITE.format(count=count))
        seconds(folder, "test_2000.py", "--fitcheck")  # fills the cache with 2,000 distinct cases
        (folder / "conftest.py").write_text(NO_WORKER)
        runs = [
            ("test_200.py", *OFF),
            ("test_200.py", "--fitcheck"),
            ("test_200.py", *ALONE, *OFF),
            ("test_200.py", *ALONE, "--fitcheck"),
            ("test_2000.py", *ALONE, "--fitcheck"),
            ("test_1.py", *ALONE, *OFF),
            ("test_1.py", *ALONE),
        ]
        padded_bare, padded, bare, few, many, absent, installed = medians(folder, 15, *runs)
    print(f"200 cached cases, among plugins: {padded:.2f} s ({padded / padded_bare:.2f} times)")
    print(f"200 cached cases, alone: {few:.2f} s ({few / bare:.2f} times)")
    print(f"2,000 cached cases: {many:.2f} s ({many / few:.2f} times the 200)")
    added = installed / absent - 1
    print(f"installed but off: {installed:.3f} s against {absent:.3f} s ({added:+.1%})")


if __name__ == "__main__":
    main()
