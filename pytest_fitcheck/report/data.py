"""The report as JSON."""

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
