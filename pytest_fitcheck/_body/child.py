"""The child process: pytest on virtual cards, which collects and then dry-runs on request."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Callable, Generator, Iterable
from pathlib import Path

import pytest

from .._core import protocol
from .._core.channel import open_channel
from .._core.device import Target
from .._core.findings import describe_refusals
from .._core.project import add_test_file
from .._core.protocol import decode, encode
from .._core.user_code.dependencies import state_of
from .._core.user_code.sources import Sources
from .._frontend.plugin.collected_marks import describe_marks
from .._frontend.plugin.hooks.xdist import switch_off_xdist
from .._frontend.plugin.options import BODY_CHILD
from .._frontend.plugin.settings import read_settings
from . import hub
from .collecting import ImportRefusals
from .folders import private_folder, scratch_folder
from .importer import RewritingFinder

# With these, the child would write the user's reports, or wait for a person.
_OPTIONS_OFF = {"xmlpath", "htmlpath", "report_log", "json_report", "allure_report_dir", "pastebin"}
_OPTIONS_OFF |= {"usepdb", "trace", "maxfail", "cacheclear", "looponfail", "forked"}
_CACHE_WRITERS = ("lfplugin", "nfplugin", "stepwiseplugin")


def main() -> None:
    """Run pytest with the arguments of the first request."""
    requests, reply = open_channel()
    start = decode(requests.readline(), protocol.Envelope).message
    assert isinstance(start, protocol.Collect)
    sys.argv[:] = ["pytest", *start.arguments]
    private_folder().mkdir()
    sources = Sources(ignored=str(scratch_folder()))  # the private folder's path starts with that
    with sources.watching():
        pytest.main(start.arguments, plugins=[_ChildHooks(start.target, requests, reply, sources)])


class _ChildHooks:
    """Replaces pytest's loop over the tests with one over the requests."""

    __name__ = BODY_CHILD

    def __init__(
        self,
        target: Target,
        requests: Iterable[bytes],
        reply: Callable[[bytes], None],
        sources: Sources,
    ) -> None:
        self._target, self._requests, self._reply, self._sources = target, requests, reply, sources
        self._problems: list[protocol.Problem] = []
        self._refusals = ImportRefusals()

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
        sys.meta_path.insert(0, RewritingFinder(early_config))
        hub.install()  # not sooner: pytest's finder would hide huggingface_hub's import from it

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_parse(self) -> Generator[None, pytest.Config, pytest.Config]:
        try:
            return (yield)
        except Exception as error:  # an unknown option, or a conftest.py that cannot be imported
            self._give_up(error)
            raise

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except pytest.UsageError as error:  # a missing file, or an unknown setting
            self._give_up(error)
            raise

    def _give_up(self, error: Exception) -> None:
        words = str(error).rpartition("error: ")[2].partition("\n  inifile")[0].strip()
        self._reply(encode(protocol.Collected({}, {}, [], {}, failure=words)))

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, int, int]:
        options = vars(config.option)
        options |= dict.fromkeys(options.keys() & _OPTIONS_OFF)
        options |= {"basetemp": str(private_folder() / "pytest"), "log_file": os.devnull}
        switch_off_xdist(config)
        return (yield)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        self._settings = read_settings(session.config)
        session.config.pluginmanager.register(self._refusals)
        if self._settings.lane:
            session.config.pluginmanager.register(self._settings.lane)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makemodule(self, module_path: Path) -> None:
        add_test_file(module_path)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.passed:
            return
        text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        if refused := self._refusals.of_all:  # a skip may be the sandbox's doing
            text += f"\nfitcheck: {describe_refusals(refused)}"
        self._problems.append(protocol.Problem(report.nodeid, report.skipped and not refused, text))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        from .answers import BodyAnswers  # it imports torch, which conftest.py may have to do first

        for name in filter(session.config.pluginmanager.has_plugin, _CACHE_WRITERS):
            session.config.pluginmanager.unregister(name=name)
        marks = {item.nodeid: describe_marks(item) for item in session.items}
        answers = BodyAnswers(session, self._settings, self._target, self._sources, self._refusals)
        gc.collect()
        gc.freeze()  # the collections between tests need not walk the libraries
        locations = {item.nodeid: item.location for item in session.items}
        collected = protocol.Collected(locations, marks, self._problems, answers.read_by_collection)
        self._reply(encode(collected))
        for line in self._requests:
            message = decode(line, protocol.Envelope).message
            if isinstance(message, protocol.ReadStates):
                states = {name: state_of(name) for name in message.names}
                self._reply(encode(protocol.States(states)))
            elif isinstance(message, protocol.Ask):
                self._reply(encode(answers.answer(message)))
        return True
