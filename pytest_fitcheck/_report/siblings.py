"""Finding healed cases that have become copies of another case of their test."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from .run import Case


def repeats(cases: Sequence[Case], variants: Mapping[str, str]) -> dict[int, str]:
    """For the index of each such case, the node id that it repeats.

    ``variants`` tells apart the tests' parameters that supply no field.
    """
    if not any(case["verdict"] == "healed" for case in cases):
        return {}
    groups: dict[str, list[int]] = {}
    for index, case in enumerate(cases):
        if case["verdict"] in ("fits", "healed"):
            test = case["nodeid"].partition("[")[0], variants.get(case["nodeid"]), case["target"]
            groups.setdefault(json.dumps([test, {**case["effective"], "heal": None}]), []).append(
                index
            )
    found = {}
    for group in groups.values():
        original = cases[min(group, key=lambda index: cases[index]["verdict"] != "fits")]
        for index in group:
            if (
                cases[index]["verdict"] == "healed"
                and cases[index]["requested"] != original["requested"]
            ):
                found[index] = original["nodeid"]
    return found
