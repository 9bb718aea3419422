"""torch's CUDA build on a machine with no driver, as on most hosted runners."""

import os

import pytest
import torch

pytestmark = pytest.mark.skipif(
    os.environ.get("TOX_ENV_NAME") != "no-driver", reason="for tox -e no-driver"
)


def test_the_build_has_cuda_and_the_machine_has_none():
    assert (bool(torch.version.cuda), torch.cuda.is_available()) == (True, False)


def test_tests_run_on_the_cpu_and_cards_are_simulated(run, tiny):
    source = f"""
import pytest
pytestmark = pytest.mark.fits({tiny!r}, precision="qlora4bit")

def test_anywhere(fit): assert fit.device.type == "cpu"

@pytest.mark.fits(device="cuda")
def test_on_a_card(): pass
"""
    here = run(source=source, fresh=True)
    assert (here.ret, here.verdicts) == (0, ["fits", "unsupported"])
    assert (here.report["hardware"]["count"], here.report["hardware"]["unusable"]) == (0, [])
    assert run("--fitcheck-plan", "--fitcheck-target=t4").verdicts == ["fits", "fits"]
    gated = run("--fitcheck-require=cuda")
    assert (gated.ret, "cuda is required but absent" in gated.text) == (1, True)
