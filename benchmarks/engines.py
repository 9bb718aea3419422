"""The meta simulator against the virtual GPU: python benchmarks/engines.py [--all] [NAME...]

Each architecture runs in each of its modes on each card, and the precisions take turns. With
--all, each of those runs takes every precision.
"""

from __future__ import annotations

import argparse
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from architectures import WIDE_ENCODERS, WIDE_GENERATING, wide_config

from pytest_fitcheck import Decision, Workload, check

CARDS = ("t4", "l4", "h100")
PRECISIONS = ("fp32", "fp16", "bf16", "fp16-mixed", "bf16-mixed", "int8", "nf4", "fp4")
TOLERANCE = 0.01


class Case(NamedTuple):
    name: str
    mode: str
    precision: str
    card: str


def cases(names: Sequence[str], *, every_precision: bool) -> Iterator[Case]:
    turn = 0
    for name in [*WIDE_GENERATING, *WIDE_ENCODERS]:
        modes = ("inference", "train", *(["generate"] if name in WIDE_GENERATING else []))
        for mode, card in ((mode, card) for mode in modes for card in CARDS):
            turn += 1
            precisions = PRECISIONS if every_precision else [PRECISIONS[turn % len(PRECISIONS)]]
            if name in names or not names:
                yield from (Case(name, mode, precision, card) for precision in precisions)


def both_engines(case: Case) -> tuple[Decision, Decision]:
    """Return the decisions of ``meta`` and of ``virtual``."""
    adapters = case.mode == "train" and case.precision in ("int8", "nf4", "fp4")
    workload = Workload(
        wide_config(case.name),
        mode=case.mode,
        precision=case.precision,
        lora=adapters,
        batch_size=4,
        seq_len=400,
        new_tokens=4,
        heal=False,
    )
    meta, virtual = (check(workload, target=case.card, probe=p) for p in ("simulate", "virtual"))
    return meta, virtual


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="architectures; the default is all")
    parser.add_argument("--all", action="store_true")
    options = parser.parse_args()
    errors: dict[Case, float] = {}
    refused = disagreements = 0
    for case in cases(options.names, every_precision=options.all):
        meta, virtual = both_engines(case)
        label = f"{case.name:<31}{case.mode:<11}{case.precision:<12}{case.card:<5}"
        if meta.peak_allocated_bytes and virtual.peak_allocated_bytes:
            errors[case] = meta.peak_allocated_bytes / virtual.peak_allocated_bytes - 1
            print(f"{label}{virtual.peak_allocated_bytes:>15,}{errors[case]:+9.2%}", flush=True)
        else:
            refused += meta.verdict == virtual.verdict
            disagreements += meta.verdict != virtual.verdict
            print(f"{label}meta: {meta.reason}; virtual: {virtual.reason}", flush=True)
    sizes = [abs(error) for error in errors.values()]
    over = sum(size > TOLERANCE for size in sizes)
    print(
        f"{len(sizes)} runs of {len({case.name for case in errors})} architectures: median error "
        f"{statistics.median(sizes):.2%}, worst {max(sizes):.2%}, {over} over {TOLERANCE:.0%}; "
        f"{refused} more ran on neither engine, and {disagreements} on one only"
    )
    raise SystemExit(bool(over or disagreements))


if __name__ == "__main__":
    main()
