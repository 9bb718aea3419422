"""torch's CUDA build on a machine with no driver, as on most hosted runners."""

import pytest
import torch

pytestmark = pytest.mark.skipif(
    not torch.version.cuda or torch.cuda.is_available(), reason="needs torch for CUDA, and no card"
)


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
