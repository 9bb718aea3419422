"""Finding healed cases that have become copies of another case of their test."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from ..._core.decision import Verdict
from ..._core.records import Case


def find_repeats(cases: Sequence[Case], variants: Mapping[str, str]) -> dict[int, str]:
    """Map the index of each healed case that duplicates another to the other's node id.

    ``variants`` has a digest of each test's parameters that supply no workload field. Cases whose
    digests differ are not duplicates, even if they run the same workload.
    """
    if not any(case["verdict"] == Verdict.HEALED for case in cases):
        return {}
    groups: dict[str, list[int]] = {}
    for index, case in enumerate(cases):
        if case["verdict"] in (Verdict.FITS, Verdict.HEALED):
            test = case["nodeid"].partition("[")[0], variants.get(case["nodeid"]), case["target"]
            key = json.dumps([test, {**case["effective"], "heal": None}])
            groups.setdefault(key, []).append(index)
    found = {}
    for group in groups.values():
        # The original is the first case that fits unchanged, or else the first healed one.
        original = cases[min(group, key=lambda index: cases[index]["verdict"] != Verdict.FITS)]
        for index in group:
            case = cases[index]
            if case["verdict"] == Verdict.HEALED and case["requested"] != original["requested"]:
                found[index] = original["nodeid"]
    return found
