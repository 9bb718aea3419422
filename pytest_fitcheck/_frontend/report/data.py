"""The report as data: JSON, the healed settings as YAML, and a GitHub Actions matrix."""

from __future__ import annotations

import json

from .run import Run

SCHEMA = 1


def as_json(run: Run) -> str:
    """Return the JSON report. It is not indented, since that takes ``json`` off its C encoder."""
    report: dict[str, object] = {
        "schema": SCHEMA,
        "hardware": run.hardware,
        "workers": run.workers,
        "failures": run.failures,
        "drift": run.drift,
        "leaks": run.leaks,
        "peaks": run.peaks,
        "watch": run.watch,
    }
    if run.lanes:
        report |= {"lanes": run.lanes.tests, "unplaced": run.lanes.unplaced}
    report["cases"] = run.cases
    return json.dumps(report) + "\n"


def as_matrix(run: Run) -> str:
    """Return a GitHub Actions matrix with one job for each lane."""
    lanes = run.lanes.tests if run.lanes else {}
    return json.dumps({"include": [{"card": c, "tests": len(t)} for c, t in lanes.items()]}) + "\n"


def as_patches(run: Run) -> str:
    """Return the healed settings as YAML: the fields to put in each test's mark."""
    import yaml

    patches = [
        {"nodeid": case["nodeid"], "target": case["target"], "fits": case["changes"]}
        for case in run.cases
        if case["changes"]
    ]
    return yaml.safe_dump({"schema": SCHEMA, "patches": patches}, sort_keys=False)
