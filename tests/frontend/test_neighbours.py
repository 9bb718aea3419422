"""Runs in a process of their own, with the options and plugins that people use."""

import functools
import json
import sys

import pytest

SUITE = """
import sys, unittest
import pytest
from .shapes import WIDTH

def build():
    import torch
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.ReLU())

def inputs(workload, device):
    import torch
    return {"input": torch.ones(workload.batch_size, WIDTH, device=device)}

@pytest.mark.fits(model=build, inputs=inputs, mode="train", batch_size=4096)
@pytest.mark.usefixtures("fit")
class TestCase(unittest.TestCase):
    def test_healed(self):
        self.assertEqual(self.fit.batch_size * self.fit.grad_accum, 4096)
        self.assertLess(self.fit.batch_size, 4096)
        self.assertNotIn("torch", sys.modules)

    @pytest.mark.fits(memory="1TiB")
    def test_skipped(self):
        self.fail()

    @unittest.skip("its own reason")
    @pytest.mark.fits(memory="1TiB")
    def test_left_alone(self):
        self.fail()
"""


def test_strict_options_xdist_and_unittest_together(run, pytester, tiny):
    trains = f"""
import pytest

@pytest.mark.fits(model={tiny!r}, precision="qlora4bit", seq_len=8, gradient_checkpointing=True)
def test_qlora(fit):
    fit.load(weights="random")(**fit.batch(), use_cache=False).loss.backward()
"""
    files = {"suite/__init__": "", "suite/shapes": "WIDTH = 256", "suite/test_a": SUITE}
    pytester.makepyfile(**files, test_z=trains)
    options = (
        "-n2 --dist=loadfile --strict-markers -pno:cacheprovider --import-mode=importlib -Werror"
    )
    if sys.version_info >= (3, 15):  # there, importing transformers' own dependencies warns
        options += " -Wignore::DeprecationWarning"
    done = run(*options.split(), "--fitcheck-memory=8MiB", "-v", fresh=True)
    done.assert_outcomes(passed=2, skipped=2)
    assert sorted(done.verdicts) == ["fits", "healed", "too_big"]
    assert "HEALED suite/test_a.py::TestCase::test_healed" in done.out
    assert not (pytester.path / ".pytest_cache").exists()


def test_without_the_flag_almost_nothing_is_imported(pytester):
    pytester.makepyfile("""
import sys, pytest

@pytest.mark.fits(model="org/name")
def test_it():
    assert not {"torch", "transformers", "msgspec", "psutil"} & set(sys.modules)
    assert len([name for name in sys.modules if name.startswith("pytest_fitcheck.")]) < 10
""")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.fixture
def together(run, monkeypatch):
    """Runs with every installed plugin on, each in a process of its own."""
    monkeypatch.delenv("PYTEST_ADDOPTS")
    return functools.partial(run, fresh=True)


def test_a_rerun_keeps_its_healed_argument(together, tiny):
    source = f"""
import pytest
seen = []

@pytest.mark.parametrize("batch_size", [16])
@pytest.mark.fits(model={tiny!r}, mode="train")
def test_it(batch_size, fit):
    seen.append((batch_size, fit.grad_accum))
    assert seen == [(4, 4), (4, 4)]
"""
    done = together("--reruns=1", "--fitcheck-memory=24MiB", source=source)
    assert (done.ret, done.case["verdict"], done.case["outcome"]) == (0, "healed", "passed")


CROWD = """
import asyncio, pytest
from hypothesis import given, settings, strategies

pytestmark = pytest.mark.fits(model={model!r}, mode="train", batch_size=16)

@pytest.mark.asyncio
async def test_async(fit):
    await asyncio.sleep(0)
    assert (fit.batch_size, fit.grad_accum) == (4, 4)

@settings(max_examples=5)
@given(number=strategies.integers())
def test_property(fit, number):
    assert fit.batch_size * fit.grad_accum == 16

tries = []

@pytest.mark.flaky(reruns=1)
def test_flaky(fit):
    tries.append(fit.batch_size)
    assert tries == [4, 4]

@pytest.mark.timeout(2)  # less than a worker takes to start
def test_hurried(fit):
    assert fit.healed == {{"batch_size": 4, "grad_accum": 4}}

@pytest.mark.asyncio
@pytest.mark.fits(memory="1TiB")
async def test_skipped():
    raise AssertionError
"""


@pytest.mark.parametrize("options", ["-n0", "-n2"])
def test_all_the_neighbours_at_once(together, pytester, tiny, options):
    done = together(
        options,
        "--cov=.",
        "--cov-report=json",
        "--fitcheck-memory=24MiB",
        source=CROWD.format(model=tiny),
    )
    assert done.result.parseoutcomes().items() >= {"passed": 4, "skipped": 1, "rerun": 1}.items()
    assert (done.ret, "random seed" in done.text or "randomly-seed" in done.text) == (0, True)
    assert sorted(done.verdicts) == ["healed"] * 4 + ["too_big"]
    (covered,) = json.loads((pytester.path / "coverage.json").read_text())["files"].values()
    assert len(covered["missing_lines"]) == 1


def test_hypothesis_still_objects_to_other_fixtures(pytester):
    pytester.makepyfile("""
import pytest
from hypothesis import given, strategies

@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.fits
@given(flag=strategies.booleans())
def test_fit(fit, fit_hardware, batch_size, flag): assert fit.batch_size == batch_size

@given(flag=strategies.booleans())
def test_other(fit, tmp_path, flag): pass
""")
    result = pytester.runpytest()
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["FAILED *::test_other*"])


def test_last_failed_exit_first_and_collect_only(run):
    source = """
import pytest

@pytest.mark.fits(memory="1MiB")
def test_fails(): assert False

@pytest.mark.fits(memory="1TiB")
def test_skipped(): pass

@pytest.mark.fits(mode="trian")
def test_invalid(): pass
"""
    collected = run("--collect-only", source=source)
    assert (collected.ret, collected.report) == (0, None)
    assert run().verdicts == ["fits", "too_big", "invalid"]
    assert run("--lf").verdicts == ["fits", "invalid"]
    stopped = run("-x")
    assert (stopped.ret, stopped.case["outcome"]) == (1, "failed")


def test_a_plan_keeps_the_list_of_last_failed_tests(run):
    run(source="def test_fails(): assert False\ndef test_passes(): pass")
    run("--fitcheck-plan")
    run("--lf").assert_outcomes(failed=1)
