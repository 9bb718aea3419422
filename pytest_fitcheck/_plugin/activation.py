"""Registering the parts of the plugin that a run with fitcheck needs."""

from __future__ import annotations

import dataclasses
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import pytest

from .._checker import Checker
from .._core.errors import InvalidInput
from .._engines import require_virtual_gpu
from .hooks.busy_cards import BusyCardHooks
from .hooks.current_card import CurrentCardHooks
from .hooks.failure_cleanup import FailureCleanupHooks
from .hooks.fit_check import FitCheckHooks
from .hooks.metering import MeteringHooks
from .hooks.neighbours import LastFailedHooks, TimeoutHooks
from .hooks.reporting import ReportingHooks
from .hooks.requirement import RequirementHooks
from .lazy_meter import LazyMemoryMeter
from .progress import ProgressLine
from .settings import read_settings
from .state import CHECKER


def activate(config: pytest.Config) -> None:
    settings, progress = read_settings(config), ProgressLine(config)
    worker = getattr(config, "workerinput", None)
    checker_settings = settings.checker
    if worker:
        folder = _host_folder(worker["testrunuid"])
        folder.mkdir(mode=0o700, exist_ok=True)
        threads = max((os.cpu_count() or 1) // worker["workercount"], 1)
        checker_settings = dataclasses.replace(
            checker_settings, host_folder=folder, threads=threads
        )
    checker = config.stash[CHECKER] = Checker(checker_settings, progress=progress)
    config.add_cleanup(checker.close)
    if checker_settings.probe == "virtual":
        targets = [checker.named_target(name) for name in settings.targets]
        try:
            require_virtual_gpu(targets or [checker.local_target()])
        except InvalidInput as error:
            raise pytest.UsageError(f"--fitcheck-probe: {error}") from None
    meter = LazyMemoryMeter(lambda: checker.hardware.device)
    config.add_cleanup(meter.stop)

    # pytest calls the last of these first, so a test is set up from the bottom of the list.
    parts: list[Any] = [TimeoutHooks(), MeteringHooks(settings, checker, meter), CurrentCardHooks()]
    if worker:
        from .._scheduling.ledger import Ledger
        from .hooks.scheduling import SchedulingHooks

        ledger = Ledger(folder, worker["workerid"])
        checker.lease.lender = SchedulingHooks(settings, checker, ledger, meter, progress)
        parts.append(checker.lease.lender)
    parts += [
        FitCheckHooks(settings, checker),
        FailureCleanupHooks(ledger.holders if worker else list),
    ]
    parts += [RequirementHooks(settings.require, checker)] if settings.require else []
    parts += [] if worker or settings.plan else [BusyCardHooks(checker, settings.wait, progress)]
    parts += [settings.lane] if settings.lane else []
    parts.append(_Remote(checker) if worker else ReportingHooks(settings, checker))
    parts += [] if worker else [_HostFolder(config)]
    parts += (
        [LastFailedHooks(config.cache)] if getattr(config, "cache", None) and not worker else []
    )
    for part in parts:
        config.pluginmanager.register(part, f"fitcheck-{type(part).__name__.strip('_').lower()}")


class _Remote:
    """Sends an xdist worker's own hardware to the controller."""

    def __init__(self, checker: Checker) -> None:
        self._checker = checker

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        vars(session.config)["workeroutput"]["fitcheck_hardware"] = (
            self._checker.hardware.describe()
        )


class _HostFolder:
    """Removes the folder that this host's workers shared."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        folder = _host_folder(node.workerinput["testrunuid"])
        self._config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def _host_folder(run: str) -> Path:
    name = "".join(char for char in run if char.isalnum())
    return Path(tempfile.gettempdir(), f"fitcheck-{name}")
