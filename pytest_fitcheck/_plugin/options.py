"""The flags and their ini twins. PYTEST_DONT_REWRITE"""

from __future__ import annotations

from typing import Any

import pytest

# Each option's name, the placeholder of its value (None for a switch), and its help.
OPTIONS: dict[str, tuple[str | None, str]] = {
    "fitcheck": (None, "dry-run tests marked 'fits', and heal or skip those that cannot run"),
    "fitcheck_plan": (None, "decide and report, but run no fixture and no test"),
    "fitcheck_target": ("CARDS", "decide for these cards, such as t4,a100-80gb or 2xt4"),
    "fitcheck_memory": ("SIZE", "cap the device's capacity, as in 2GiB"),
    "fitcheck_probe": ("HOW", "simulate, virtual, real, or auto (default): simulate, then confirm"),
    "fitcheck_heal": ("HOW", "for marks without heal: safe (default) or all; off overrides marks"),
    "fitcheck_json": ("PATH", "write the report as JSON"),
    "fitcheck_patch": ("PATH", "write the healed settings as YAML"),
    "fitcheck_report": ("PATHS", "write the report as .md or .html; separate several with commas"),
    "fitcheck_require": (
        "DEVICE",
        "stop unless this machine has gpu, cuda, rocm, xpu, mps or a card",
    ),
    "fitcheck_max_skips": ("N", "fail if fitcheck skips more tests than this"),
    "fitcheck_fail_on": (
        "LIST",
        "fail on unknown, healed, too_big, unsupported, drift, nonfinite; or none",
    ),
    "fitcheck_strict": (None, "fail on all of those"),
    "fitcheck_record": (None, "write each test's peak to fitcheck.lock"),
    "fitcheck_matrix": ("PATH", "write a plan's lanes as a GitHub Actions matrix"),
    "fitcheck_lane": ("CARD", "run only this card's share of the plan in --fitcheck-lanes"),
    "fitcheck_lanes": ("PATH", "the JSON report of a plan"),
    "fitcheck_timeout": ("SECONDS", "the time limit of one dry run (default 300)"),
}
SETTINGS = {
    "fitcheck_headroom": "the share of capacity that a healed test leaves free (default 0.1)",
    "fitcheck_max_attempts": "the most dry runs spent on healing one case (default 10)",
    "fitcheck_wait": "the most seconds that an xdist worker waits for memory (default 1800)",
    "fitcheck_drift_tolerance": "the share by which a recorded peak may grow (default 0.1)",
    "fitcheck_lock": "the file of recorded peaks (default fitcheck.lock)",
    "fitcheck_cache_dir": "where results are kept (default: within pytest's cache)",
}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_to(parser: pytest.Parser) -> None:
    group = parser.getgroup("fitcheck", "hardware fit of ML tests (each flag implies --fitcheck)")
    for name, (metavar, text) in OPTIONS.items():
        kind: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
        group.addoption(flag(name), default=None, help=text, **kind)
        if metavar:
            parser.addini(name, text, default=None)
        else:
            parser.addini(name, text, type="bool", default=None)
    for name, text in SETTINGS.items():
        parser.addini(name, text, default=None)
    parser.addini("fitcheck_cpu_metering", "follow tests' tensors on a CPU", "bool", default=True)
    parser.addini(
        "fitcheck_cards", "more cards, as in 'my-card: memory=24GiB capability=8.9'", "linelist"
    )


def is_on(config: pytest.Config) -> bool:
    if any(config.getoption(name) is not None for name in OPTIONS):
        return True
    try:
        return bool(config.getini("fitcheck"))
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(f"fitcheck: {error}") from None
