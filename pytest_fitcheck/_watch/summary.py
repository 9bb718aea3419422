"""A watch's findings as plain data, for the reports."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

from .event import TensorStats
from .records import GradientFlow
from .watch import LEVELS, Watch

_MAX_ENTRIES = 200


def summarise(watch: Watch) -> dict[str, Any]:
    """Each layer appears with its latest statistics and gradient norm, and its latest flag."""
    records = [record for hook in watch.hooks for record in hook.records]
    stats = {record.layer: record for record in records if isinstance(record, TensorStats)}
    flows = [record for record in records if isinstance(record, GradientFlow)]
    flags = {flow.layer: f"{flow.flag} at step {flow.step}" for flow in flows if flow.flag}
    norms = {flow.layer: flow.norm if math.isfinite(flow.norm) else None for flow in flows}
    alerts = sorted(watch.alerts, key=lambda alert: -LEVELS.index(alert.level))
    figures = ("name", "checks", "runs", "last_step", "total_seconds", "mean_seconds", "errors")
    return {
        "alerts": [dataclasses.asdict(alert) for alert in alerts[:_MAX_ENTRIES]],
        "alert_count": len(alerts),
        "hooks": [{name: getattr(hook, name) for name in figures} for hook in watch.hooks],
        "stats": [_finite(dataclasses.asdict(record)) for record in stats.values()],
        "gradients": [
            {"layer": layer, "norm": norm, "flag": flags.get(layer)}
            for layer, norm in reversed(norms.items())
        ],
    }


def problems(watch: Watch) -> list[str]:
    """What fails the test."""
    critical = [alert for alert in watch.alerts if alert.level == "critical"]
    lines = [f"critical at step {a.step} in {a.layer}: {a.message}" for a in critical[:1]]
    return [*lines, *filter(None, (hook._problem() for hook in watch.hooks))]


def _finite(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, and the mean of finite values can still overflow."""
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()
    }
