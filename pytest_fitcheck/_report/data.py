"""The report as data: JSON, the healed settings as YAML, and a GitHub Actions matrix."""

from __future__ import annotations

import json

from .run import Run

SCHEMA = 1


def as_json(run: Run) -> str:
    """One case to a line, which keeps a large report quick to write and easy to search."""
    names = ("hardware", "workers", "failures", "drift", "leaks", "peaks", "watch")
    parts = {"schema": SCHEMA, **{name: getattr(run, name) for name in names}}
    if run.lanes:
        parts |= {"lanes": run.lanes.tests, "unplaced": run.lanes.unplaced}
    head = "".join(f'"{name}": {json.dumps(value)},\n' for name, value in parts.items())
    cases = ",\n".join(json.dumps(case) for case in run.cases)
    return f'{{{head}"cases": [\n{cases}\n]}}\n'


def as_matrix(run: Run) -> str:
    lanes = run.lanes.tests if run.lanes else {}
    return json.dumps({"include": [{"card": c, "tests": len(t)} for c, t in lanes.items()]}) + "\n"


def as_patches(run: Run) -> str:
    """The healed settings, as the fields to put in each test's mark."""
    import yaml

    patches = [
        {"nodeid": case["nodeid"], "target": case["target"], "fits": case["changes"]}
        for case in run.cases
        if case["changes"]
    ]
    return yaml.safe_dump({"schema": SCHEMA, "patches": patches}, sort_keys=False)
