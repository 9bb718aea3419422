"""The marks that take the place of hand-written skips."""

import pytest
import torch

from pytest_fitcheck import InvalidInput, Workload, check


@pytest.mark.parametrize(
    ("fields", "refuses", "accepts"),
    [
        ({"device": "gpu"}, "cpu", "t4"),
        ({"device": ["cuda", "xpu"]}, "mi300x", "t4"),
        ({"device": ("rocm", "cuda")}, "cpu", "mi300x"),
        ({"device": torch.device("cuda", 0)}, "cpu", "t4"),
        ({"gpus": 2}, "t4", "2xt4"),
        ({"device": "gpu", "attention": "flash_attention_2"}, "t4", "l4"),
    ],
    ids=str,
)
def test_a_mark_with_no_model_states_what_the_device_must_do(fields, refuses, accepts):
    verdicts = [check(Workload(**fields), target=name).verdict for name in (refuses, accepts)]
    assert verdicts == ["unsupported", "fits"]


@pytest.mark.parametrize(
    "fields", [{"precision": "int8"}, {"lora": True}, {"optimizer": "adamw_8bit"}], ids=str
)
def test_a_mark_with_no_model_needs_its_packages(monkeypatch, fields):
    monkeypatch.setattr(
        "pytest_fitcheck._core.hardware.profile.installed_version", lambda name: None
    )
    decision = check(Workload(device="gpu", **fields), target="t4")
    assert (decision.verdict, "is not installed" in decision.reason) == ("unsupported", True)


@pytest.mark.parametrize("device", [[], ["cpu", "cuda"], ["cuda", "tpu"]])
def test_devices_that_cannot_be_meant(device):
    with pytest.raises(InvalidInput, match="device"):
        Workload(device=device)


def test_the_summary_of_a_half_converted_suite(run):
    source = """
import pytest

@pytest.mark.fits(device=["cuda", "xpu"])
class TestWithANameThatIsAsLongAsTheOnesInRealSuites:
    def test_that_does_not_fit_on_the_same_line(self): pass

    @pytest.mark.fits(precision="fp16")
    def test_half(self): pass

    @pytest.mark.skipif(True, reason="test requires a GPU")
    def test_not_converted(self): pass
"""
    done = run("--fitcheck-plan", "--fitcheck-target=mi300x", source=source)
    assert done.text.count("needs a cuda or xpu device") == 1
    assert "not judged: 1 test skipped by other marks here" in done.text
    assert "\n  ::test_that_does_not_fit_on_the_same_line\n" in done.out
    assert done.cases[0]["requested"]["device"] == ["cuda", "xpu"]


def test_a_second_card_is_asked_for_by_count():
    with pytest.raises(InvalidInput, match='write device="cuda", gpus=2'):
        Workload(device="cuda:1")


def test_unittests_own_skips_set_nothing_up_and_go_to_the_largest_lane(run):
    source = """
import pytest, unittest

@pytest.mark.fits(device="xpu")
class TestMarked(unittest.TestCase):
    @classmethod
    def setUpClass(cls): raise RuntimeError("no such device")

    @unittest.skip("slow")
    def test_slow(self): pass

@unittest.skipUnless(False, "test requires a GPU")
class TestUnmarked(unittest.TestCase):
    def test_it(self): pass

@unittest.skip("pytest ignores this on a plain class")
@pytest.mark.fits(memory="1MiB")
class TestPlain:
    def test_it(self): pass
"""
    done = run("-rs", source=source)
    done.assert_outcomes(passed=1, skipped=2)
    assert ": slow" in done.text
    plan = run("--fitcheck-plan", "--fitcheck-target=t4,h100")
    assert "not judged: 2 tests" in plan.text
    assert {card: len(tests) for card, tests in plan.report["lanes"].items()} == {
        "t4": 1,
        "h100": 2,
    }


def test_with_no_model_an_argument_may_mean_something_else(run, tiny):
    source = f"""
import pytest, torch
pytestmark = pytest.mark.parametrize("dtype, batch_size", [(torch.float64, 0)])

@pytest.mark.fits(memory="1MiB")
def test_kernel(dtype, batch_size): pass

@pytest.mark.fits({tiny!r})
def test_model(dtype, batch_size): pass
"""
    done = run(source=source)
    assert done.verdicts == ["fits", "invalid"]
    assert (done.cases[0]["bindings"], len(done.cases[0]["notes"])) == ({}, 2)
