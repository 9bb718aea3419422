"""What layer hooks found, in words."""

from __future__ import annotations

from collections.abc import Iterator

from ..._core.records import Watched
from .run import count


def watch_lines(watched: Watched, limit: int | None = None) -> Iterator[str]:
    """Yield up to ``limit`` alerts and as many flagged gradients, then each hook's figures."""
    for text, _ in watch_lines_with_levels(watched, limit):
        yield text


def watch_lines_with_levels(
    watched: Watched, limit: int | None = None
) -> Iterator[tuple[str, str | None]]:
    """Yield the lines of ``watch_lines``, each with its level if it is an alert."""
    alerts = watched["alerts"][:limit]
    for alert in alerts:
        level = alert["level"]
        yield f"{level} at step {alert['step']} in {alert['layer']}: {alert['message']}", level
    if watched["alert_count"] > len(alerts):
        yield f"and {count(watched['alert_count'] - len(alerts), 'more alert')}", None
    flagged = [flow for flow in watched["gradients"] if flow["flag"]]
    for flow in flagged[:limit]:
        yield f"gradient of {flow['layer']}: {flow['flag']}", None
    if limit is not None and len(flagged) > limit:
        yield f"and {count(len(flagged) - limit, 'more flagged layer')}", None
    for hook in watched["hooks"]:
        last = "" if hook["last_step"] is None else f", last at step {hook['last_step']}"
        figures = (
            f"{hook['name']}: {count(hook['runs'], 'run')} "
            f"in {count(hook['checks'], 'check')}{last}, "
            f"{hook['total_seconds'] * 1000:.1f} ms"
            f" ({hook['mean_seconds'] * 1000:.2f} a check), {count(hook['errors'], 'error')}"
        )
        yield figures, None


def stats_rows(watched: Watched) -> list[list[str]]:
    """Return a header, then a row with the latest tensor statistics of each layer."""
    names = (
        "layer",
        "step",
        "shape",
        "dtype",
        "min",
        "max",
        "mean",
        "std",
        "nan_count",
        "inf_count",
    )
    return [list(names), *([_cell(stats[name]) for name in names] for stats in watched["stats"])]


def _cell(value: object) -> str:
    if isinstance(value, list | tuple):
        return "x".join(map(str, value)) or "scalar"
    if isinstance(value, float):
        return f"{value:.4g}"
    return "-" if value is None else str(value)
