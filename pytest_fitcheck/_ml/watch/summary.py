"""A watch's findings as plain data, for the reports."""

from __future__ import annotations

import dataclasses
import math

from ..._core.records import AlertRecord, HookRecord, Watched
from .event import TensorStats
from .hook import Hook
from .records import Alert, GradientFlow, Record
from .watch import LEVELS, Watch

_MAX_ENTRIES = 200


def summarise(watch: Watch) -> Watched:
    """Return the alerts, the hooks' counters, and each layer's latest statistics and gradients."""
    records = [record for hook in watch.hooks for record in hook.records]
    stats = {record.layer: record for record in records if isinstance(record, TensorStats)}
    flows = [record for record in records if isinstance(record, GradientFlow)]
    flags = {flow.layer: f"{flow.flag} at step {flow.step}" for flow in flows if flow.flag}
    norms = {flow.layer: flow.norm if math.isfinite(flow.norm) else None for flow in flows}
    alerts = sorted(watch.alerts, key=lambda alert: -LEVELS.index(alert.level))
    return {
        "alerts": [_alert_record(alert) for alert in alerts[:_MAX_ENTRIES]],
        "alert_count": len(alerts),
        "hooks": [_hook_record(hook) for hook in watch.hooks],
        "stats": [_finite(dataclasses.asdict(record)) for record in stats.values()],
        "gradients": [
            {"layer": layer, "norm": norm, "flag": flags.get(layer)}
            for layer, norm in reversed(norms.items())
        ],
    }


def problems(watch: Watch) -> list[str]:
    """Return the messages that fail the test: the first critical alert, and each faulty hook's."""
    critical = [alert for alert in watch.alerts if alert.level == "critical"]
    lines = [f"critical at step {a.step} in {a.layer}: {a.message}" for a in critical[:1]]
    return [*lines, *filter(None, (hook._problem() for hook in watch.hooks))]


def _alert_record(alert: Alert) -> AlertRecord:
    return {
        "layer": alert.layer,
        "step": alert.step,
        "level": alert.level,
        "message": alert.message,
    }


def _hook_record(hook: Hook[Record]) -> HookRecord:
    return {
        "name": hook.name,
        "checks": hook.checks,
        "runs": hook.runs,
        "last_step": hook.last_step,
        "total_seconds": hook.total_seconds,
        "mean_seconds": hook.mean_seconds,
        "errors": hook.errors,
    }


def _finite(values: dict[str, object]) -> dict[str, object]:
    """Replace NaN and infinity with ``None``, since JSON has neither.

    Even the mean of finite values can overflow.
    """
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in values.items()
    }
