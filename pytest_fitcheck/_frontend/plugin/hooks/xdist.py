"""The hooks for what xdist's controller and workers share: a folder, and hardware profiles."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import pytest

from ...._core.hardware.machine import Machine

HARDWARE_KEY = "fitcheck_hardware"


class _Gateway(Protocol):
    id: str


class Node(Protocol):
    """What is used of xdist's ``WorkerController``. xdist need not be installed."""

    gateway: _Gateway
    workerinput: Mapping[str, str]


class WorkerHooks:
    """Sends an xdist worker's hardware profile to the controller, which may be on another host."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        vars(session.config)["workeroutput"][HARDWARE_KEY] = self._machine.hardware.describe()


class ControllerHooks:
    """Removes the folder that this host's workers shared, when the run ends."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Node) -> None:
        folder = host_folder(node.workerinput["testrunuid"])
        self._config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def host_folder(run_id: str) -> Path:
    """Return the folder in which one run's workers on a host keep their ledger and results."""
    name = "".join(char for char in run_id if char.isalnum())
    return Path(tempfile.gettempdir(), f"fitcheck-{name}")


def switch_off_xdist(config: pytest.Config) -> int:
    """Keep xdist from starting workers, and return how many it was asked for."""
    count = len(getattr(config.option, "tx", ()))
    if config.pluginmanager.has_plugin("xdist"):
        vars(config.option).update(dist="no", tx=[], numprocesses=0)
    return count
