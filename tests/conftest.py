import gc
import json
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
from _pytest.pytester import SysModulesSnapshot
from hypothesis import settings
from support import LLAMA_8B, TINY_LLAMA, write_config

from pytest_fitcheck._control import checker as _checker
from pytest_fitcheck._frontend import api as _api

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("quick")

# pytester moves HOME, and the model cache should not move with it.
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache" / "huggingface"))
os.environ.setdefault("XDG_CACHE_HOME", str(Path.home() / ".cache"))  # nor the virtual GPU
os.environ.pop("GITHUB_STEP_SUMMARY", None)
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with the config of a small Llama."""
    return write_config(tmp_path_factory.mktemp("tiny"), TINY_LLAMA)


@pytest.fixture(scope="session")
def llama_8b(tmp_path_factory):
    return write_config(tmp_path_factory.mktemp("llama-8b"), LLAMA_8B)


@pytest.fixture(autouse=True)
def _quick_collections():
    """pytest and the engine collect often, and need not walk the libraries each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def pytester(pytester, monkeypatch):
    """Runs get these plugins only if a test takes the variable away."""
    neighbours = ("asyncio", "pytest_cov", "randomly", "rerunfailures", "syrupy")
    monkeypatch.setenv("PYTEST_ADDOPTS", " ".join(f"-pno:{name}" for name in neighbours))
    return pytester


class Run:
    """A pytest run and its JSON report."""

    def __init__(self, result, report):
        self.result = result
        self.ret = result.ret
        self.out = result.stdout.str()
        self.text = " ".join((self.out + result.stderr.str()).split())
        self.assert_outcomes = result.assert_outcomes
        self.report = json.loads(report.read_text()) if report.exists() else None
        self.cases = self.report["cases"] if self.report else []
        self.verdicts = [case["verdict"] for case in self.cases]

    @property
    def case(self):
        (case,) = self.cases
        return case


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs pytest with fitcheck on. Runs in this process share workers, to save their start."""

    class Borrowed:
        on = staticmethod(_api._shared_virtual_workers().on)
        ask, turn = staticmethod(_api._shared_worker().ask), _api._shared_worker().turn

        def close(self):
            pass

    monkeypatch.setattr(_checker, "host_worker", lambda threads: Borrowed())
    monkeypatch.setattr(_checker, "VirtualWorkers", Borrowed)
    monkeypatch.setenv("COLUMNS", "80")

    def run(*args, source=None, fresh=False):
        if source:
            pytester.makepyfile(test_it=source)
        report = pytester.path / "report.json"
        report.unlink(missing_ok=True)
        runner = pytester.runpytest_subprocess if fresh else pytester.runpytest_inprocess
        return Run(runner(f"--fitcheck-json={report}", *args), report)

    return run


@pytest.fixture(scope="session", autouse=True)
def _libraries_stay_imported(tmp_path_factory):
    """pytester forgets what a run imported, but torch's native parts can be loaded only once."""
    restore, scratch = SysModulesSnapshot.restore, str(tmp_path_factory.getbasetemp())

    def forget_only_test_files(snapshot):
        kept = {
            name: module
            for name, module in list(sys.modules.items())
            if not str(getattr(module, "__dict__", {}).get("__file__")).startswith(scratch)
        }
        restore(snapshot)
        sys.modules.update({**kept, **sys.modules})

    with mock.patch.object(SysModulesSnapshot, "restore", forget_only_test_files):
        yield
