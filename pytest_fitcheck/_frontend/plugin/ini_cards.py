"""Reading ``fitcheck_cards`` outside a pytest run."""

from __future__ import annotations

import os
from unittest import mock

import pytest

from ..._core.errors import InvalidInput
from . import options


class _CardReader:
    """Ends pytest's start once it has read its configuration file."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        options.add_to(parser)

    @pytest.hookimpl(tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> int:
        self.lines = options.read_card_lines(config)
        return 0


def cards_in_ini_file() -> list[str]:
    """Return the lines in the file that pytest would use in this folder. No user's code runs."""
    reader = _CardReader()
    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
    emptied = [f"-o{name}=" for name in ("addopts", "required_plugins", "filterwarnings")]
    with mock.patch.dict(os.environ, alone):
        if pytest.main(["--noconftest", "-pno:warnings", *emptied], plugins=[reader]):
            raise InvalidInput("pytest's configuration file, where fitcheck_cards is, has an error")
    return reader.lines
