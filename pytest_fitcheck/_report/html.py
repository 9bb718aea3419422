"""The report as one page that needs no other file and runs no script."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from .._core.units import format_size
from . import charts
from .run import Case, Run, machine
from .tables import attempt_rows, matrix_rows, printable, source_in
from .watching import Watched, stats_rows, watch_lines


def render(run: Run) -> str:
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    anchors = {id(case): f"case-{number}" for number, case in enumerate(run.cases)}
    body = [
        f"<h1>fitcheck</h1><p>{text(run.totals())}. On {text(machine(run.hardware))}.</p>",
        _list(run.failures, "failure"),
        _list([*run.findings(), *run.background()]),
        _matrix(run, anchors) if run.cases else "",
        *(
            _case(case, anchors[id(case)])
            for cases in run.by_test().values()
            for case in cases.values()
        ),
        *(_watched(test, watched) for test, watched in run.watch.items()),
    ]
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>fitcheck report</title><style>{style}</style></head><body>\n"
        + "\n".join(body)
        + "\n</body></html>\n"
    )


def text(value: object) -> str:
    return escape(printable(str(value)))


def _matrix(run: Run, anchors: dict[int, str]) -> str:
    head, *rows = matrix_rows(run, needs=True)
    lines = []
    for row, cases in zip(rows, run.by_test().values(), strict=True):
        cells: list[str] = []
        for title, cell in zip(head, row, strict=True):
            case = cases.get(title) if cells else None
            link = f'<a href="#{anchors[id(case)]}">{text(cell)}</a>' if case else text(cell)
            cells.append(f'<td class="{text(case["verdict"]) if case else ""}">{link}</td>')
        lines.append(f"<tr>{''.join(cells)}</tr>")
    return _table(head, lines)


def _case(case: Case, anchor: str) -> str:
    verdict, model = text(case["verdict"]), case["requested"]["model"]
    facts = [f"model: {model}"] if model else []
    facts += [f"{field} comes from the argument {name}" for field, name in case["bindings"].items()]
    if case["phases"]:
        phases = ", ".join(f"{name} {format_size(size)}" for name, size in case["phases"].items())
        facts.append(f"peaks ({source_in(case)}): {phases}; highest in {case['peak_module']}")
    parts = [
        f'<h2><span class="{verdict}">{verdict}</span> {text(case["nodeid"])}'
        f" <small>on {text(case['target'])}</small></h2><p>{text(case['reason'])}</p>",
        _list(case["warnings"], "failure"),
        _list([*facts, *case["notes"]]),
    ]
    if model and case["attempts"]:
        parts.append(_plain_table(attempt_rows(case)))
    figures = charts.breakdown(case) + charts.timeline(case)
    return f'<section id="{anchor}">{"".join(parts)}<div class="charts">{figures}</div></section>'


def _watched(test: str, watched: Watched) -> str:
    stats = _plain_table(stats_rows(watched)) if watched["stats"] else ""
    return (
        f"<section><h2>{text(test)} <small>layer hooks</small></h2>{_list([*watch_lines(watched)])}"
        f"{stats}{charts.gradient_norms(watched['gradients'])}</section>"
    )


def _plain_table(rows: Sequence[Sequence[str]]) -> str:
    cells = ("".join(f"<td>{text(cell)}</td>" for cell in row) for row in rows[1:])
    return _table(rows[0], [f"<tr>{row}</tr>" for row in cells])


def _table(head: Sequence[str], rows: Iterable[str]) -> str:
    titles = "".join(f"<th>{text(title)}</th>" for title in head)
    return f'<div class="scroll"><table><tr>{titles}</tr>{"".join(rows)}</table></div>'


def _list(items: Sequence[str], style: str = "") -> str:
    entries = "".join(f"<li>{text(item)}</li>" for item in items)
    return f'<ul class="{style}">{entries}</ul>' if items else ""
