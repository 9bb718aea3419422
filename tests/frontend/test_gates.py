"""Each gate, tripping and passing, with and without xdist."""

import json
import os

import pytest
from support import DEVICES

from pytest_fitcheck._core.device import Accelerators, Device, Hardware
from pytest_fitcheck._core.hardware.catalogue import catalogue
from pytest_fitcheck._core.hardware.requirement import shortfall
from pytest_fitcheck._core.protocol import Inspected
from pytest_fitcheck._core.units import GIB

both = pytest.mark.parametrize("xdist", [(), ("-n2",)], ids=["serial", "xdist"])

SUITE = """
import pytest

def test_unmarked(): pytest.skip("its own skip")

@pytest.mark.fits(memory="1MiB")
def test_fits(): pass

@pytest.mark.fits(memory="9TiB")
def test_too_big(): pass

@pytest.mark.fits(device="xpu")
def test_unsupported(): pass

@pytest.mark.fits
def test_unknown(): pass

@pytest.mark.fits(model={model!r}, mode="train", batch_size=16)
def test_healed(fit): fit.workload
"""


@both
def test_fail_on_strict_and_max_skips(run, tiny, xdist):
    options = (*xdist, "--fitcheck-memory=24MiB")
    assert run(*options, "--fitcheck-max-skips=2", source=SUITE.format(model=tiny)).ret == 0
    done = run(*options, "--fitcheck-strict", "--fitcheck-max-skips=1")
    done.assert_outcomes(passed=3, skipped=3)
    assert done.ret == 1
    conditions = ("unknown", "healed", "too_big", "unsupported")
    assert done.result.outlines[-5:] == [
        *(f"fitcheck: failing on {name}: test_it.py::test_{name}" for name in conditions),
        "fitcheck: 2 skipped, over --fitcheck-max-skips=1: test_it.py::test_too_big and 1 more",
    ]
    assert run(*options, "--fitcheck-strict", "-k", "test_fits or unmarked").ret == 0
    done = run(*options, "--fitcheck-fail-on=too_big,drift")
    assert (done.ret, len(done.report["failures"])) == (1, 1)
    assert run(*options, "-ofitcheck_strict=true", "--fitcheck-fail-on=none").ret == 0


@pytest.fixture
def fake_card(pytester, monkeypatch):
    """Gives this and all child pytest processes a T4, or whatever the variable says."""
    pytester.makeconftest("""
import os
from pytest_fitcheck._core.device import Hardware
from pytest_fitcheck._core.hardware import catalogue, host, profile as hardware
import pytest

patch = pytest.MonkeyPatch()
state = os.environ["FAKE_CARD"]
found = Hardware(
    accelerators=(catalogue.catalogue()["t4"],) if state == "works" else (),
    unusable=("cuda:0: it is busy",) if state == "broken" else (),
    cpu=host.profile_cpu(), cpu_cores=1, versions={},
)
patch.setattr(hardware, "profile", lambda inspect: found)
def pytest_unconfigure(): patch.undo()
""")
    return lambda state: monkeypatch.setenv("FAKE_CARD", state)


@both
def test_require(run, fake_card, xdist):
    fake_card("works")
    run(*xdist, "--fitcheck-require=t4", source="def test_it(): pass").assert_outcomes(passed=1)
    for state, words in (("none", "required but absent"), ("broken", "present but unusable")):
        fake_card(state)
        done = run(*xdist, "--fitcheck-require=cuda")
        assert (done.ret, words in done.text, "passed" in done.text) == (1, True, False)


def test_require_never_trusts_the_cached_profile(run, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "pytest_fitcheck._core.hardware.profile._may_find_a_card", lambda build: True
    )
    answer = Inspected(Accelerators())
    monkeypatch.setattr(
        "pytest_fitcheck._control.launch.worker.Worker.ask",
        lambda *a, **k: asked.append(a) or answer,
    )
    for options in ((), (), ("--fitcheck-require=gpu",)):
        run(*options, source="def test_it(): pass")
    assert len(asked) == 2


@pytest.mark.parametrize(
    ("wanted", "name", "gib", "met"),
    [
        ("a100-80gb", "NVIDIA A100-SXM4-80GB", 79.3, True),
        ("a100-80gb", "NVIDIA A100-SXM4-40GB", 39.5, False),
        ("h200", "NVIDIA H20", 139, False),
        ("l40", "NVIDIA L40S", 44.4, False),
        ("2xt4", "Tesla T4", 14.7, False),
        ("rocm", "Tesla T4", 14.7, False),
    ],
)
def test_cards_are_matched_by_whole_words(wanted, name, gib, met):
    card = Device(kind="cuda", name=name, total_bytes=int(gib * GIB))
    hardware = Hardware(accelerators=(card,), cpu=DEVICES["cpu"], cpu_cores=1, versions={})
    assert (shortfall(wanted, hardware, catalogue()) is None) is met


FLEET = """
import pytest

@pytest.mark.parametrize("need", ["1GiB", "20GiB", "500GiB"])
@pytest.mark.fits(params={"memory": "need"})
def test_need(need): pass

@pytest.mark.fits
def test_unknown(): pass

@pytest.mark.skipif(True, reason="no GPU on the planner")
def test_never_judged(): pass

def test_unmarked(): pass
"""
PLAN = ("--fitcheck-plan", "--fitcheck-target=a100-80gb,t4,l4")


@both
def test_a_fleet_plan_places_every_test(run, pytester, xdist):
    options = (*xdist, *PLAN, "--fitcheck-fail-on=none", "--fitcheck-matrix=matrix.json")
    done = run(*options, "--fitcheck-max-skips=1", source=FLEET)
    assert done.ret == 0
    assert "test_need[20GiB] too_big fits fits l4" in done.text
    assert "no card can run test_it.py::test_need[500GiB]" in done.text
    lanes = {
        card: [t.partition("::test_")[2] for t in tests]
        for card, tests in done.report["lanes"].items()
    }
    assert lanes == {
        "t4": ["need[1GiB]", "unmarked"],
        "l4": ["need[20GiB]"],
        "a100-80gb": ["never_judged", "unknown"],
    }
    matrix = json.loads((pytester.path / "matrix.json").read_text())
    assert matrix["include"][:2] == [{"card": "t4", "tests": 2}, {"card": "l4", "tests": 1}]
    assert run(*options, "--fitcheck-max-skips=0").ret == 1

    os.replace("report.json", "plan.json")  # noqa: PTH105
    pytester.makepyfile(test_new="def test_added_since(): pass")
    lane = (*xdist, "--fitcheck-lanes=plan.json")
    run(*lane, "--fitcheck-lane=t4").assert_outcomes(passed=2)
    run(*lane, "--fitcheck-lane=a100-80gb").assert_outcomes(passed=2, skipped=1)
    assert "did you mean 't4'" in run(*lane, "--fitcheck-lane=t5").text
