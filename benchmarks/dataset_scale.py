"""Time and memory of profile_dataset on JSON Lines files of short rows, without a tokenizer.

    python benchmarks/dataset_scale.py [--megabytes 1000] [--row-bytes 64]

It profiles a file of that size and one with a tenth of the rows, each in a fresh process.
It needs Linux or macOS.
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

from pytest_fitcheck._ml.datasets.api import profile_dataset

MEMORY_LIMIT_MB = 500
RATIO_LIMIT = 13


def write_rows(path: Path, rows: int, row_bytes: int) -> None:
    """Every hundredth row repeats the one before it."""
    width = row_bytes - len('{"text":""}\n')
    with path.open("w") as file:
        file.writelines(
            f'{{"text":"{row - (row % 100 == 99):x<{width}}"}}\n' for row in range(rows)
        )


def peak_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def measure(path: Path, rows: int) -> tuple[float, float, float]:
    before, cpu, wall = peak_mb(), time.process_time(), time.perf_counter()
    profile = profile_dataset(path)
    assert (profile.samples, profile.duplicates) == (rows, rows // 100), profile
    return time.process_time() - cpu, time.perf_counter() - wall, peak_mb() - before


def main() -> int:
    parser = argparse.ArgumentParser(description="Time and memory of profile_dataset.")
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--row-bytes", type=int, default=64)
    options = parser.parse_args()
    most = options.megabytes * 10**6 // options.row_bytes
    seconds = []
    for rows in (most // 10, most):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.jsonl")
            write_rows(path, rows, options.row_bytes)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                cpu, wall, memory = pool.apply(measure, (path, rows))
            print(
                f"{path.stat().st_size / 1e6:,.0f} MB, {rows:,} rows: {cpu:.1f} s of CPU, "
                f"{wall:.1f} s in all, {memory:.0f} MB beyond the imports",
                flush=True,
            )
        seconds.append(cpu)
    ratio = seconds[1] / seconds[0]
    print(f"ten times the rows take {ratio:.1f} times as long")
    return int(memory >= MEMORY_LIMIT_MB or ratio > RATIO_LIMIT)


if __name__ == "__main__":
    sys.exit(main())
