"""The wheel, in an environment with no optional library and no other plugin."""

import importlib.util
import json
import os

import pytest
from support import TINY_LLAMA, write_config

import pytest_fitcheck

pytestmark = pytest.mark.skipif(
    os.environ.get("TOX_ENV_NAME") != "no-extras", reason="for tox -e no-extras"
)
SUITE = """
import pytest
pytestmark = pytest.mark.fits("model")

@pytest.mark.fits(mode="train", batch_size=16)
def test_trains(fit, fit_watch):
    net = fit.load(weights="random")
    fit_watch.assert_finite(net)
    for _ in range(fit.grad_accum):
        net(**fit.batch()).loss.backward()

@pytest.mark.fits(lora=True)
def test_lora(): pass

@pytest.mark.fits(precision="nf4")
def test_quantized(): pass

@pytest.mark.fits(precision="nf4", heal=["precision"])
def test_falls_back(fit): assert fit.precision == "bf16"
"""


def test_the_environment_is_bare():
    optional = ("peft", "bitsandbytes", "accelerate", "pyarrow", "xdist", "hypothesis")
    assert not any(map(importlib.util.find_spec, optional))
    assert "site-packages" in pytest_fitcheck.__file__


@pytest.mark.parametrize("probe", ["simulate", "real"])
def test_what_needs_no_extra_runs_and_the_rest_says_what_it_lacks(pytester, probe):
    write_config(pytester.path / "model", TINY_LLAMA)
    pytester.makepyfile(SUITE)
    files = ("--fitcheck-json=r.json", "--fitcheck-report=r.html", "--fitcheck-patch=r.yaml")
    options = (f"--fitcheck-probe={probe}", "--fitcheck-memory=24MiB", "--fitcheck-record")
    result = pytester.runpytest_subprocess(*files, *options)
    result.assert_outcomes(passed=2, skipped=2)
    assert result.ret == 0
    cases = json.loads((pytester.path / "r.json").read_text())["cases"]
    assert [case["verdict"] for case in cases] == ["healed", "unsupported", "unsupported", "healed"]
    assert "needs peft" in cases[1]["reason"]
    assert "needs bitsandbytes" in cases[2]["reason"]


def test_parquet_names_its_extra(tmp_path):
    (tmp_path / "a.parquet").write_bytes(b"PAR1")
    with pytest.raises(pytest_fitcheck.FitcheckError, match=r"pytest-fitcheck\[parquet\]"):
        pytest_fitcheck.profile_dataset(tmp_path / "a.parquet")
