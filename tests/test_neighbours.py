"""Runs in a process of their own, with the options and plugins that people use."""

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
    assert not {"torch", "transformers", "pytest_fitcheck._core"} & set(sys.modules)
""")
    pytester.runpytest_subprocess().assert_outcomes(passed=1)


def test_a_rerun_keeps_its_healed_argument(run, tiny):
    source = f"""
import pytest
seen = []

@pytest.mark.parametrize("batch_size", [16])
@pytest.mark.fits(model={tiny!r}, mode="train")
def test_it(batch_size, fit):
    seen.append((batch_size, fit.grad_accum))
    assert seen == [(4, 4), (4, 4)]
"""
    done = run("--reruns=1", "--fitcheck-memory=24MiB", source=source)
    assert (done.ret, done.case["verdict"], done.case["outcome"]) == (0, "healed", "passed")
