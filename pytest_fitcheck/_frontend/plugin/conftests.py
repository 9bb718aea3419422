"""Keeping the user's ``conftest.py`` files out of the pytest that plans bodies.

That process has no sandbox, and their hooks often clear a folder of results or post a report.
"""

from __future__ import annotations

import contextlib

import pytest

from ..._core import patches
from .options import BODY_CHILD


def leave_to_children(early_config: pytest.Config, parser: pytest.Parser, args: list[str]) -> None:
    """Load no ``conftest.py`` here. The children do, and check the options that those add."""
    known = early_config.known_args_namespace
    known.no_cov = True  # pytest-cov would replace its data with none
    if early_config.pluginmanager.has_plugin(BODY_CHILD) or known.collectonly or known.help:
        return
    known.noconftest = True
    unknown = parser.parse_known_and_unknown_args(args)[1]
    args[:] = [argument for argument in args if argument not in unknown]
    stack = contextlib.ExitStack()
    early_config.add_cleanup(stack.close)
    stack.enter_context(patches.patched({"pytest:Config._validate_config_options": lambda _: None}))
