"""A simulated CPU against a real CPU run: python benchmarks/agreement.py"""

from __future__ import annotations

from architectures import CASES, small_config

from pytest_fitcheck import Workload, check


def main() -> None:
    worst = 0.0
    for name, mode in CASES:
        workload = Workload(small_config(name), mode=mode, batch_size=2, seq_len=48, new_tokens=8)
        simulated, real = (check(workload, target="cpu", probe=how) for how in ("simulate", "real"))
        if not (simulated.peak_allocated_bytes and real.peak_allocated_bytes):
            raise SystemExit(f"{name}, {mode}: {simulated.reason}; {real.reason}")
        error = simulated.peak_allocated_bytes / real.peak_allocated_bytes - 1
        worst = max(worst, abs(error))
        print(f"{name:<10}{mode:<11}{real.peak_allocated_bytes:>12,} bytes{error:+9.3%}")
    print(f"{len(CASES)} runs of {len(dict(CASES))} architectures, worst error {worst:.3%}")


if __name__ == "__main__":
    main()
