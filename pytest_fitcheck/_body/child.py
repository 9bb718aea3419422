"""The child process: pytest on virtual cards, which collects and then dry-runs on request."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from pathlib import Path

import pluggy
import pytest

from .._core import protocol
from .._core.channel import open_channel
from .._core.findings import describe_refusals, read_findings
from .._core.garbage import rare_collections
from .._core.project import add_test_file, is_project_file
from .._core.protocol import decode, encode
from .._frontend.plugin.collected_marks import describe_marks
from .._frontend.plugin.hooks.xdist import switch_off_xdist
from .._frontend.plugin.options import BODY_CHILD
from .._frontend.plugin.settings import read_settings
from .._sandbox.noting import unlogged
from .._virtual import recorder
from . import hub, variables
from .askers import Askers
from .collecting import ImportRefusals, settings_of
from .folders import private_folder, scratch_folder
from .importer import RewritingFinder
from .modules import Modules
from .reads import Reads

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
    hooks = _ChildHooks(start, requests, reply)
    variables.install()
    pytest.main(start.arguments, plugins=[hooks])


class _ChildHooks:
    """Replaces pytest's loop over the tests with one over the requests."""

    __name__ = BODY_CHILD

    def __init__(
        self, start: protocol.Collect, requests: Iterable[bytes], reply: Callable[[bytes], None]
    ) -> None:
        self._start, self._requests, self._reply = start, requests, reply
        self._problems: list[protocol.Problem] = []
        self._refusals, self._modules, self._environ = ImportRefusals(), Modules(), dict(os.environ)
        self._askers, self._importing = Askers(), contextlib.ExitStack()
        self._importing.enter_context(rare_collections())
        recorder.current.claims = self._askers.claim

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
        sys.meta_path.insert(0, RewritingFinder(early_config, self._modules, self._start.version))
        hub.install()  # not sooner: pytest's finder would hide huggingface_hub's import from it
        self._stop_marking_hooks = self._mark_hooks(early_config.pluginmanager)

    def _mark_hooks(self, manager: pluggy.PluginManager) -> Callable[[], None]:
        """Have what is read count for every test, while a hook may run the project's code."""
        running: list[contextlib.ExitStack] = []

        def before(name: str, hooks: Sequence[pluggy.HookImpl], _: Mapping[str, object]) -> None:
            running.append(contextlib.ExitStack())
            files = (getattr(getattr(h.function, "__code__", 0), "co_filename", "") for h in hooks)
            if name == "pytest_generate_tests" or any(map(is_project_file, files)):
                running[-1].enter_context(self._modules.importing(""))

        return manager.add_hookcall_monitoring(before, lambda *_: running.pop().close())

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
        self._reply(encode(protocol.Collected(failure=words)))

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, int, int]:
        options = vars(config.option)
        options |= dict.fromkeys(options.keys() & _OPTIONS_OFF)
        options |= {"basetemp": str(private_folder() / "pytest"), "log_file": os.devnull}
        if options.get("randomly_seed") == "default":  # all children have to agree
            options["randomly_seed"] = 0
        switch_off_xdist(config)
        return (yield)

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        with unlogged():
            self._settings = read_settings(session.config)
        session.config.pluginmanager.register(self._refusals)
        self._splitter = session.config.pluginmanager.get_plugin("pytestsplitplugin")
        if self._splitter:  # cards may collect other tests, so only the parent can split them
            session.config.pluginmanager.unregister(self._splitter)
        for selecting in filter(None, (self._settings.lane, self._settings.shard)):
            session.config.pluginmanager.register(selecting)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makemodule(self, module_path: Path) -> None:
        add_test_file(module_path)
        self._modules.test_files.add(str(module_path))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.passed:
            return
        text = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
        if refused := self._refusals.of_all:  # a skip may be the sandbox's doing
            text += f"\nfitcheck: {describe_refusals(refused)}"
        self._problems.append(protocol.Problem(report.nodeid, report.skipped and not refused, text))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        from .serving import Server  # it imports torch, which conftest.py may have to do first

        config = session.config
        self._stop_marking_hooks()
        for name in filter(config.pluginmanager.has_plugin, _CACHE_WRITERS):
            config.pluginmanager.unregister(name=name)
        marks = {item.nodeid: describe_marks(item) for item in session.items}
        locations = {item.nodeid: item.location for item in session.items}
        group = list(session.items)
        if self._splitter:
            self._splitter.pytest_collection_modifyitems(config, group)
        reads = Reads(scratch_folder(), self._modules, self._askers)
        reads.end_collection(session, read_findings(scratch_folder()))
        scope = [settings_of(config, self._environ), *self._modules.with_effects()]
        server = Server(session, self._settings, self._start.target.count, reads, self._refusals)
        self._importing.close()
        gc.collect()
        gc.freeze()  # the collections between tests need not walk the libraries
        collected = protocol.Collected(
            locations=locations,
            marks=marks,
            in_other_groups=sorted(locations.keys() - {item.nodeid for item in group}),
            problems=self._problems,
            dependencies=dict(reads.of_collection),
            shared=dict(reads.shared),
            scope=scope,
            can_fork=server.can_fork,
            has_started_cuda=server.has_started_cuda,
        )
        self._reply(encode(collected))
        server.serve(self._requests, self._reply)
        return True
