"""Registering the parts of the plugin that a run with fitcheck needs."""

from __future__ import annotations

import pytest

from .._checker import Checker
from .gatekeeper import Gatekeeper
from .progress import ProgressLine
from .reporter import Reporter
from .settings import read_settings
from .state import CHECKER


def activate(config: pytest.Config) -> None:
    settings = read_settings(config)
    checker = config.stash[CHECKER] = Checker(settings.checker, progress=ProgressLine(config))
    config.add_cleanup(checker.close)
    config.pluginmanager.register(Gatekeeper(settings, checker), "fitcheck-gatekeeper")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(Reporter(settings, checker), "fitcheck-reporter")
