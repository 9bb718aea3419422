"""The page's figures, as inline SVG."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from .._core.units import format_size
from .run import Case

_WIDTH, _HEIGHT, _ROW, _LETTER = 440, 170, 21, 7


def bars(caption: str, rows: Sequence[tuple[str, float, str]], width: int = _WIDTH) -> str:
    """Each row is a label, a length from 0 to 1, and the text of its value."""
    left = min(max((len(label) for label, _, _ in rows), default=0) * _LETTER + 8, width // 2)
    right = max((len(value) for _, _, value in rows), default=0) * _LETTER + 8
    parts = []
    for number, (label, share, value) in enumerate(rows):
        top, length = number * _ROW, share * (width - left - right)
        parts.append(
            f'<text y="{top + 14}">{escape(label[-(left // _LETTER) :])}</text>'
            f'<rect class="bar" x="{left}" y="{top + 3}" width="{length:.1f}" height="14"/>'
            f'<text x="{left + length + 6:.1f}" y="{top + 14}">{escape(value)}</text>'
        )
    return _figure(caption, "".join(parts), len(rows) * _ROW, width) if rows else ""


def gradient_norms(flows: Sequence[Mapping[str, Any]]) -> str:
    logs = [math.log10(flow["norm"]) for flow in flows if flow["norm"]] or [0]
    low, span = min(logs) - 1, max(logs) - min(logs) + 1
    rows = []
    for flow in flows:
        norm = flow["norm"]
        share = 1 if norm is None else (math.log10(norm) - low) / span if norm else 0
        value = "not finite" if norm is None else f"{norm:.3g}"
        rows.append((flow["layer"], share, f"{value}, {flow['flag']}" if flow["flag"] else value))
    return bars("Latest gradient norm by layer, on a log scale", rows, 2 * _WIDTH)


def breakdown(case: Case) -> str:
    sizes = {name.replace("_", " "): size for name, size in case["breakdown"].items() if size}
    largest = max(sizes.values(), default=1)
    rows = [(name, size / largest, format_size(size)) for name, size in sizes.items()]
    return bars("What the peak holds", rows)


def timeline(case: Case) -> str:
    """Allocated and reserved bytes, on top of the context, against the capacity."""
    points, capacity = case["timeline"], case["capacity_bytes"]
    if len(points) < 2:
        return ""
    context = case["breakdown"].get("context", 0)
    peak = max(reserved for _, reserved in points) + context
    top = max(peak, capacity or 0, 1) * 1.15

    def height(size: float) -> float:
        return _HEIGHT * (1 - size / top)

    parts = []
    for column, name in ((1, "reserved"), (0, "allocated")):
        step = _WIDTH / (len(points) - 1)
        line = " ".join(
            f"{n * step:.1f},{height(p[column] + context):.1f}" for n, p in enumerate(points)
        )
        parts.append(f'<polygon class="{name}" points="0,{_HEIGHT} {line} {_WIDTH},{_HEIGHT}"/>')
    if capacity:
        level = height(capacity)
        parts.append(
            f'<line class="capacity" x2="{_WIDTH}" y1="{level:.1f}" y2="{level:.1f}"/>'
            f'<text y="{level - 5:.1f}">capacity {format_size(capacity)}</text>'
        )
    caption = (
        f"From loading to the last step: allocated (dark) and reserved, up to {format_size(peak)}"
    )
    return _figure(caption, "".join(parts), _HEIGHT)


def _figure(caption: str, content: str, height: int, width: int = _WIDTH) -> str:
    return (
        f'<figure style="width: {width + 24}px">'
        f"<figcaption>{escape(caption)}</figcaption>"
        f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{escape(caption)}">'
        f"{content}</svg></figure>"
    )
