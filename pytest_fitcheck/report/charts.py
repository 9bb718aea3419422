"""The page's figures, as inline SVG."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from ..core.units import format_size
from .run import Case

_WIDTH, _HEIGHT, _ROW, _LABEL = 440, 170, 21, 110


def bars(caption: str, rows: Sequence[tuple[str, float, str]]) -> str:
    """Each row is a label, a length from 0 to 1, and the text of its value."""
    parts = []
    for number, (label, share, value) in enumerate(rows):
        top, length = number * _ROW, share * (_WIDTH - _LABEL - 80)
        parts.append(
            f'<text y="{top + 14}">{escape(label)}</text>'
            f'<rect class="bar" x="{_LABEL}" y="{top + 3}" width="{length:.1f}" height="14"/>'
            f'<text x="{_LABEL + length + 6:.1f}" y="{top + 14}">{escape(value)}</text>'
        )
    return _figure(caption, "".join(parts), len(rows) * _ROW) if rows else ""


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


def _figure(caption: str, content: str, height: int) -> str:
    return (
        f"<figure><figcaption>{escape(caption)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{escape(caption)}">'
        f"{content}</svg></figure>"
    )
