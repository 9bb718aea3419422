"""The report as GitHub-flavoured Markdown."""

from __future__ import annotations

import re
from collections.abc import Sequence

from .run import Run, count, machine
from .tables import attempt_rows, matrix_rows, needs_details, printable
from .watching import watch_lines

# GitHub drops a step summary of over 1 MiB.
_MAX_ROWS, _MAX_DETAILS = 1000, 200
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;"}


def render(run: Run) -> str:
    lines = ["## fitcheck", "", _text(f"{run.totals()}. On {machine(run.hardware)}."), ""]
    lines += [f"- **{_text(failure)}**" for failure in run.failures]
    lines += [f"- {_text(sentence)}" for sentence in (*run.findings(), *run.background())]
    if run.cases:
        rows = matrix_rows(run, needs=True)
        lines += ["", *_table(rows[: _MAX_ROWS + 1])]
        if len(rows) > _MAX_ROWS + 1:
            lines += [
                "",
                f"{count(len(rows) - _MAX_ROWS - 1, 'test')} more are in the JSON report.",
            ]
    for case in list(filter(needs_details, run.cases))[:_MAX_DETAILS]:
        title = f"{case['verdict']}: {case['nodeid']} on {case['target']}"
        model = case["requested"]["model"]
        sentences = [
            case["reason"],
            *([f"model: {model}"] if model else []),
            *case["warnings"],
            *case["notes"],
        ]
        lines += ["", f"### {_text(title)}", "", *(f"- {_text(s)}" for s in sentences)]
        if model and case["attempts"]:
            lines += ["", *_table(attempt_rows(case))]
    for test, watched in list(run.watch.items())[:_MAX_DETAILS]:
        found = (f"- {_text(line)}" for line in watch_lines(watched, 10))
        lines += ["", f"### layer hooks: {_text(test)}", "", *found]
    return "\n".join(lines) + "\n\n"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    head, *body = (f"| {' | '.join(map(_text, row))} |" for row in rows)
    return [head, "|" + "---|" * len(rows[0]), *body]


def _text(text: str) -> str:
    """Nothing in it is markup. An underscore within a word never is, and stays readable."""
    special = r"[<>&\\`*\[\]|~#!$@]|(?<![^\W_])_|_(?![^\W_])|^[-+]|:(?=//)|(?<=www)\."
    return re.sub(special, lambda match: _ENTITIES.get(match[0], "\\" + match[0]), printable(text))
