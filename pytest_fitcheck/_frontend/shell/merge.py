"""The ``merge`` command, which makes one plan and one lock file of several shards' reports."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from ..._core.errors import InvalidInput
from ..._core.files import write_atomically
from ..ci import lockfile
from ..ci.plans import read_plans
from ..report.data import matrix_of


def main(arguments: list[str]) -> int:
    """Return 0. A usage error exits with 2."""
    parser = argparse.ArgumentParser(prog="python -m pytest_fitcheck merge", description=__doc__)
    parser.add_argument("reports", nargs="+", metavar="SHARD.json")
    parser.add_argument("--json", type=Path, metavar="PATH", help="write the whole plan's report")
    parser.add_argument("--matrix", type=Path, metavar="PATH", help="write its lanes as a matrix")
    parser.add_argument("--lock", type=Path, metavar="PATH", help="add its peaks to this lock file")
    options = parser.parse_args(arguments)
    if not (options.json or options.matrix or options.lock):
        parser.error("name a file to write, with --json, --matrix or --lock")
    try:
        paths = [Path(name) for given in options.reports for name in given.split(",")]
        plan = read_plans(paths)
        if len({frozenset(read_plans([path]).cards) for path in paths} - {frozenset()}) > 1:
            raise InvalidInput("the reports are for different targets, so not shards of one plan")
        if options.lock:
            old = lockfile.read_peaks(options.lock, mends_conflicts=True)
            write_atomically(options.lock, lockfile.merged_text(old, plan.peaks))
        if options.matrix:
            write_atomically(options.matrix, matrix_of(plan.lanes))
        if options.json:
            shards = [json.loads(path.read_bytes()) for path in paths]
            whole = shards[0] | {name: getattr(plan, name) for name in _JOINED}
            whole |= {
                name: [e for each in shards for e in each[name]] for name in ("cases", "failures")
            }
            whole["drift"] = {test: e for each in shards for test, e in each["drift"].items()}
            write_atomically(options.json, json.dumps(whole) + "\n")
    except (InvalidInput, OSError) as error:
        parser.error(str(error))
    return 0


_JOINED = ("lanes", "unplaced", "cards", "leaks", "peaks", "uncollected", "interrupted")
