"""The header and the summary, in plain ASCII that fits the terminal's width."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._core.decision import Verdict
from .._core.device import Device, Hardware, Target, on_virtual_cards
from .._core.units import format_size
from .._core.workload import format_fields
from .run import Case, Run, count
from .tables import attempt_rows, matrix_rows, need_of, needs_details, printable, source_in
from .watching import Watched, watch_lines

Line = tuple[str, str | None]
"""Its text and its colour."""

_MAX_ROWS, _MAX_DETAILS, _MAX_NAMES = 40, 20, 3
_COLOURS = {
    "healed": "cyan",
    "too_big": "yellow",
    "unsupported": "yellow",
    "invalid": "red",
    "unknown": "purple",
}


def header(hardware: Hardware, targets: Sequence[Target], probe: str, cap: int | None) -> list[str]:
    cpu, cores = hardware.cpu, hardware.cpu_cores
    kind = "virtual GPU, " if on_virtual_cards() else ""
    lines = [f"{device.torch_device} {kind}{_device(device)}" for device in hardware.accelerators]
    lines += [f"card {index} is busy, so tests go to it last" for index in hardware.busy]
    lines += [f"unusable: {cause}" for cause in hardware.unusable]
    lines.append(
        f"CPU, {count(cores, 'core') if cores else 'cores unknown'}, "
        f"RAM {format_size(cpu.total_bytes)} ({format_size(cpu.free_bytes)} free), "
        f"bf16 {cpu.bf16 or 'unknown'}"
    )
    versions = ", ".join(
        f"{name} {found or 'missing'}" for name, found in hardware.versions.items()
    )
    settings = [f"probe {probe}", *([f"cap {format_size(cap)}"] if cap else [])]
    settings += [f"target {t.label} ({format_size(t.device.total_bytes)})" for t in targets]
    return [
        f"fitcheck: {lines[0]}",
        *(f"  {line}" for line in (*lines[1:], versions, ", ".join(settings))),
    ]


def summary(run: Run, width: int, *, everything: bool) -> Iterator[Line]:
    """A table of cases, then the story of each that did not simply fit.

    Unless ``everything`` is asked for, a long run leaves out plain fits, and then the overflow.
    """
    tests = run.by_test()
    cases = [case for by_target in tests.values() for case in by_target.values()]
    listed = list(tests)
    if len(listed) > _MAX_ROWS and not everything:
        odd = (t for t in tests if any(c["verdict"] != Verdict.FITS for c in tests[t].values()))
        listed = list(odd)[:_MAX_ROWS]
    if len(run.cards) > 1:
        head, *rows = matrix_rows(run, needs=False)
        rows = [row for row in rows if len(listed) == len(tests) or row[0] in listed]
        yield from _table([head, *rows], [None] * len(rows), width)
    else:
        yield from _case_table([case for test in listed for case in tests[test].values()], width)
    if len(listed) < len(tests):
        yield f"{count(len(tests) - len(listed), 'case')} not listed; -v lists all", None

    groups: dict[Any, list[Case]] = {}
    for case in cases:
        if needs_details(case):
            key = case["verdict"], case["reason"], str(case["warnings"]), str(_fallbacks(case))
            groups.setdefault(key, []).append(case)
    ordered = sorted(groups.values(), key=lambda group: group[0]["verdict"] == Verdict.FITS)
    for group in ordered if everything else ordered[:_MAX_DETAILS]:
        yield from _details(group, width, everything)
    yield "", None
    if len(groups) > _MAX_DETAILS and not everything:
        hidden = count(len(groups) - _MAX_DETAILS, "reason")
        yield f"{hidden} not shown; -v shows all", None
    notes = Counter(note for case in cases for note in case["notes"])
    for note, number in notes.most_common(None if everything else _MAX_DETAILS):
        yield from _wrapped(f"note ({count(number, 'case')}): {note}", width, "")
    findings = list(run.findings())
    for finding in findings if everything else findings[:_MAX_ROWS]:
        yield from _wrapped(finding, width, "", "yellow")
    if len(findings) > _MAX_ROWS and not everything:
        yield f"{len(findings) - _MAX_ROWS} more such lines; -v shows all", None
    for sentence in (*run.background(), run.totals()):
        yield from _wrapped(sentence, width, "")


def watch_summary(tests: Mapping[str, Watched], width: int, *, everything: bool) -> Iterator[Line]:
    """Tests with alerts come first."""
    ordered = sorted(tests, key=lambda test: not tests[test]["alert_count"])
    for test in ordered if everything else ordered[:_MAX_DETAILS]:
        yield from _wrapped(test, width, "", "bold")
        for line in watch_lines(tests[test], None if everything else _MAX_NAMES):
            colour = {"critical": "red", "warning": "yellow"}.get(line.partition(" ")[0])
            yield from _wrapped(line, width, "  ", colour)
    if len(ordered) > _MAX_DETAILS and not everything:
        yield f"{count(len(ordered) - _MAX_DETAILS, 'test')} not shown; -v shows all", None


def _device(device: Device) -> str:
    capability = device.compute_capability
    return (
        f"{device.name}, {format_size(device.total_bytes)} "
        f"({format_size(device.free_bytes)} free), "
        + (f"cc {capability[0]}.{capability[1]}, " if capability else "")
        + f"bf16 {device.bf16 or 'unknown'}"
    )


def _case_table(cases: Sequence[Case], width: int) -> Iterator[Line]:
    if not cases:
        return
    places = {(case["target"], case["capacity_bytes"]) for case in cases}
    rows = [["target", "capacity", "verdict", "need", "source"]]
    for case in cases:
        place = [case["target"], _capacity(case)]
        rows.append([*place, case["verdict"], need_of(case), source_in(case) or case["source"]])
    title = "case"
    if len(places) == 1:  # say it once, and leave the room to the names
        rows = [row[2:] for row in rows]
        title = f"case on {cases[0]['target']} ({_capacity(cases[0])})"
    names = [title, *(case["nodeid"] for case in cases)]
    colours = [_COLOURS.get(case["verdict"]) for case in cases]
    yield from _table([[name, *row] for name, row in zip(names, rows, strict=True)], colours, width)


def _table(
    rows: Sequence[Sequence[str]], colours: Sequence[str | None], width: int
) -> Iterator[Line]:
    """The first column holds node ids, which are grouped under their files and never cut."""
    head, *figures = _aligned([row[1:] for row in rows])
    title, *tests = (row[0] for row in rows)
    names = ["  " + printable(test.partition("::")[2] or test) for test in tests]
    room = max(min(max(map(len, [title, *names])), width - 3 - max(map(len, [head, *figures]))), 4)
    yield f"{title[:room]:<{room}}  {head}", "bold"
    file = None
    for test, name, cells, colour in zip(tests, names, figures, colours, strict=True):
        if (here := test.partition("::")[0]) != file:
            yield from _wrapped(file := here, width, "")
        if len(name) > room:
            yield from _wrapped(name.strip(), width, "  ", colour)
            name = ""
        yield f"{name:<{room}}  {cells}", colour


def _details(group: Sequence[Case], width: int, everything: bool) -> Iterator[Line]:
    first, group = group[0], list({case["nodeid"]: case for case in group}.values())
    colour = _COLOURS.get(first["verdict"])
    yield "", None
    for case in group if everything else group[:_MAX_NAMES]:
        yield from _wrapped(f"{case['verdict'].upper()} {case['nodeid']}", width, "", colour)
    if len(group) > _MAX_NAMES and not everything:
        yield f"  and {len(group) - _MAX_NAMES} more like these", colour
    yield from _wrapped(first["reason"], width, "  ")
    for warning in first["warnings"]:
        yield from _wrapped(f"warning: {warning}", width, "  ", "yellow")
    if first["bindings"]:
        pairs = (
            field if field == name else f"{field} <- {name}"
            for field, name in first["bindings"].items()
        )
        yield from _wrapped(f"from arguments: {', '.join(pairs)}", width, "  ")
    if rows := _fallbacks(first):
        for cells, row in zip(
            _aligned([row[:-1] for row in rows], pad_last=True), rows, strict=True
        ):
            parts = textwrap.wrap(row[-1], max(width - len(cells) - 5, 8))
            for number, part in enumerate(parts):
                yield f"  {'' if number else cells:<{len(cells)}} {part}", None
    if first["changes"]:
        yield from _marker(first["changes"], width)


def _fallbacks(case: Case) -> list[list[str]]:
    tabled = case["verdict"] in ("healed", "too_big", "unsupported") and case["requested"]["model"]
    return attempt_rows(case) if tabled else []


def _marker(fields: dict[str, Any], width: int) -> Iterator[Line]:
    """A mark that can be pasted as it stands."""
    whole = f"  @pytest.mark.fits({format_fields(fields)})"
    parts = [f"      {format_fields({name: value})}," for name, value in fields.items()]
    for line in [whole] if len(whole) < width else ["  @pytest.mark.fits(", *parts, "  )"]:
        yield line, None


def _capacity(case: Case) -> str:
    return format_size(case["capacity_bytes"]) if case["capacity_bytes"] else "-"


def _aligned(rows: Sequence[Sequence[str]], *, pad_last: bool = False) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    gap = " " if pad_last else "  "
    lines = [gap.join(map(str.ljust, row, widths)) for row in rows]
    return lines if pad_last else [line.rstrip() for line in lines]


def _wrapped(text: str, width: int, indent: str, colour: str | None = None) -> Iterator[Line]:
    options: dict[str, Any] = {"initial_indent": indent, "subsequent_indent": indent + "  "}
    # A node id that is too long for a line breaks before the test's name.
    words = printable(text).split(" ")
    long = width - len(indent) - 3
    text = " ".join(" ::".join(w.rsplit("::", 1)) if len(w) > long else w for w in words)
    for line in textwrap.wrap(text, width - 1, break_on_hyphens=False, **options):
        yield line, colour
