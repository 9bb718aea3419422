"""The report as JSON, and the healed settings as YAML."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ..core.device import Hardware

SCHEMA = 1

Case = Mapping[str, Any]


def as_json(hardware: Hardware, cases: Sequence[Case]) -> str:
    """One case to a line, which keeps a large report quick to write and easy to search."""
    lines = ",\n".join(json.dumps(case) for case in cases)
    machine = json.dumps(hardware.describe())
    return f'{{"schema": {SCHEMA},\n"hardware": {machine},\n"cases": [\n{lines}\n]}}\n'


def healed_fields(case: Case) -> dict[str, Any]:
    return {name: case["effective"][name] for name in case["changed"]}


def as_patches(cases: Sequence[Case]) -> str:
    """The healed settings, as the fields to put in each test's mark."""
    import yaml

    patches = [
        {"nodeid": case["nodeid"], "target": case["target"], "fits": healed_fields(case)}
        for case in cases
        if case["changed"]
    ]
    return yaml.safe_dump({"schema": SCHEMA, "patches": patches}, sort_keys=False)
