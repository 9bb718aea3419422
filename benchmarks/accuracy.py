"""Both engines against published measurements: python benchmarks/accuracy.py MEASUREMENTS_FOLDER"""

from __future__ import annotations

import argparse
import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import several_cards
from protocols import card_of, workload_of

from pytest_fitcheck import Decision, check

Scored = tuple[dict[str, Any], Decision]
PROBES = {"meta": "simulate", "virtual": "virtual"}


def error(predicted: float | None, measured: float | None) -> float | None:
    return predicted / measured - 1 if predicted and measured else None


def errors_of(row: dict[str, Any], ours: Decision) -> dict[str, float | None]:
    extra, process = row["extra"], None
    if ours.peak_reserved_bytes and "reserved+context" in (row["process_kind"] or ""):
        process = ours.peak_reserved_bytes + ours.breakdown["context"]
    allocated, whole = row["peak_allocated_bytes"], row["process_bytes"]
    return {
        "allocated": error(ours.peak_allocated_bytes, allocated),
        "reserved": error(ours.peak_reserved_bytes, row["peak_reserved_bytes"]),
        "process": error(process, whole),
        "peer allocated": error(extra.get("peer_predicted_allocated_bytes"), allocated),
        "peer process": error(extra.get("peer_predicted_process_bytes"), whole),
    }


def spread(title: str, errors: Iterable[float | None]) -> None:
    if sizes := [abs(value) for value in errors if value is not None]:
        median, worst = statistics.median(sizes), max(sizes)
        print(f"  {title:<44}{len(sizes):>3} rows  median {median:6.2%}  worst {worst:6.2%}")


def report(title: str, scored: Sequence[Scored]) -> None:
    table = [errors_of(row, ours) for row, ours in scored]
    print(f"\n{title}: verdict, then errors of {', '.join(table[0])}")
    for (row, ours), errors in zip(scored, table, strict=True):
        cells = "".join("       -" if e is None else f"{e:+8.2%}" for e in errors.values())
        print(f"  {row['id']:<68}{ours.verdict:<12}{cells}")
        if any(abs(errors[name] or 0) > 0.1 for name in ("allocated", "reserved")):
            print(f"      not known of this run: {'; '.join(row['unknown']) or 'nothing'}")
    for name in ("allocated", "reserved"):
        spread(f"fitcheck, {name}", (errors[name] for errors in table))
    for peer, name in (("vramcalc", "allocated"), ("fitcheck-llm", "process")):
        shared = [errors for errors in table if errors[f"peer {name}"] is not None]
        spread(f"fitcheck, {name}, on {peer}'s rows", (errors[name] for errors in shared))
        spread(f"{peer}, {name}", (errors[f"peer {name}"] for errors in shared))
    wrong = [row["id"] for row, ours in scored if ours.verdict != expected_verdict(row)]
    print(f"  verdicts: {len(scored) - len(wrong)} of {len(scored)} right", *wrong, sep="\n    ")


def expected_verdict(row: dict[str, Any]) -> str:
    return "too_big" if row["oom"] or row["extra"].get("oom_inferred") else "fits"


def plot(scored: Sequence[Scored], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4.4), layout="constrained")
    for axes, name in zip(figure.subplots(1, 2), ("allocated", "reserved"), strict=True):
        key = f"peak_{name}_bytes"
        for grade, marker in (("A", "o"), ("B", "x")):
            pairs = [(row[key], getattr(d, key)) for row, d in scored if row["grade"] == grade]
            points = [(x / 2**30, y / 2**30) for x, y in pairs if x and y]
            if points:
                axes.scatter(
                    *zip(*points, strict=True), marker=marker, s=18, label=f"grade {grade}"
                )
        axes.set(xscale="log", yscale="log", xlabel="measured, GiB", ylabel="simulated, GiB")
        axes.axline((1, 1), (2, 2), color="grey", linewidth=0.6)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:g}")
            axis.set_minor_formatter("")
        axes.set_title(f"Peak {name}")
        axes.legend()
    figure.savefig(path, dpi=100)


def replay(row: dict[str, Any], folder: Path, engine: str) -> Decision:
    return check(workload_of(row, folder), target=card_of(row), probe=PROBES[engine])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds runs.jsonl and configs/")
    parser.add_argument("--grades", default="AB")
    parser.add_argument("--engines", nargs="+", choices=PROBES, default=list(PROBES))
    parser.add_argument(
        "--plot", type=Path, default=Path("accuracy.png"), help="of the last engine"
    )
    parser.add_argument(
        "--several-cards", type=Path, help="scripts/benchmarks in a checkout of fms-acceleration"
    )
    options = parser.parse_args()
    lines = (options.folder / "runs.jsonl").read_text(encoding="utf-8").splitlines()
    for engine in options.engines:
        everything: list[Scored] = []
        for grade in options.grades:
            rows = [row for row in map(json.loads, lines) if row["grade"] == grade]
            scored = [(row, replay(row, options.folder, engine)) for row in rows]
            report(f"{engine}, grade {grade}", scored)
            everything += scored
    plot(everything, options.plot)
    if options.several_cards:
        several_cards.report(options.several_cards)


if __name__ == "__main__":
    main()
