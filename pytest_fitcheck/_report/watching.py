"""What layer hooks found, in words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .run import count

Watched = Mapping[str, Any]


def watch_lines(watched: Watched, limit: int | None = None) -> Iterator[str]:
    """Up to ``limit`` alerts and as many flagged gradients, and then each hook's figures."""
    alerts = watched["alerts"][:limit]
    for alert in alerts:
        yield f"{alert['level']} at step {alert['step']} in {alert['layer']}: {alert['message']}"
    if watched["alert_count"] > len(alerts):
        yield f"and {count(watched['alert_count'] - len(alerts), 'more alert')}"
    flagged = [flow for flow in watched["gradients"] if flow["flag"]]
    for flow in flagged[:limit]:
        yield f"gradient of {flow['layer']}: {flow['flag']}"
    if limit is not None and len(flagged) > limit:
        yield f"and {count(len(flagged) - limit, 'more flagged layer')}"
    for hook in watched["hooks"]:
        last = "" if hook["last_step"] is None else f", last at step {hook['last_step']}"
        yield (
            f"{hook['name']}: {count(hook['runs'], 'run')} "
            f"in {count(hook['checks'], 'check')}{last}, "
            f"{hook['total_seconds'] * 1000:.1f} ms"
            f" ({hook['mean_seconds'] * 1000:.2f} a check), {count(hook['errors'], 'error')}"
        )


def stats_rows(watched: Watched) -> list[list[str]]:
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


def _cell(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "x".join(map(str, value)) or "scalar"
    return f"{value:.4g}" if isinstance(value, float) else "-" if value is None else str(value)
