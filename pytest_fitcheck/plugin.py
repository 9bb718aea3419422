"""The pytest entry point. PYTEST_DONT_REWRITE

Every pytest run loads this module, so it imports the rest only once fitcheck is asked for.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import pytest

from ._core.user_code import mark_decorator
from ._frontend.plugin import options

if TYPE_CHECKING:
    from collections.abc import Generator, Iterator

    from ._core.device import Hardware
    from ._frontend.fit import Fit
    from ._ml.watch.watch import Watch


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    # pytest would rewrite the asserts of all this package, which takes seconds on a new machine.
    getattr(pluginmanager.rewrite_hook, "_must_rewrite", set()).discard(__package__)
    options.add_to(parser)
    mark_decorator.install()  # before any conftest.py is imported
    if "FITCHECK_SANDBOX" in os.environ:  # pytest's own finder hides the Hub client's import
        from ._sandbox import hub_files

        hub_files.install()


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    if options.plans_bodies(early_config):
        from ._frontend.plugin.conftests import leave_to_children

        leave_to_children(early_config, parser, args)
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "fits(model=None, **fields): what the test asks of the hardware. Under --fitcheck it is "
        "dry-run first, and healed or skipped if it cannot run.",
    )
    if options.is_on(config) and not config.pluginmanager.has_plugin(options.BODY_CHILD):
        from ._core.garbage import rare_collections

        with rare_collections():
            from ._frontend.plugin.activation import activate

        activate(config)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    reports = [report for group in terminalreporter.stats.values() for report in group]
    if watched := [report for report in reports if "watch" in getattr(report, "fitcheck", ())]:
        from ._frontend.plugin.hooks.watching import write_summary

        write_summary(terminalreporter, watched)


@pytest.fixture
def fit_watch(request: pytest.FixtureRequest) -> Iterator[Watch]:
    """Hooks on a model's layers, which are removed when the test ends."""
    from ._frontend.plugin.hooks.watching import watching

    yield from watching(request)


@pytest.fixture
def fit(request: pytest.FixtureRequest) -> Fit:
    """The effective fields of the ``fits`` mark, with ``device``, ``dtype`` and ``load()``."""
    from ._frontend.plugin.fixtures import make_fit

    return make_fit(request)


@pytest.fixture(scope="session")
def fit_hardware(request: pytest.FixtureRequest) -> Hardware:
    """This machine's accelerators, CPU, RAM and library versions."""
    from ._frontend.plugin.fixtures import find_hardware

    return find_hardware(request.config)
