"""The checks that need an NVIDIA or AMD card: ``tox -e gpu``."""

import pytest
import torch
from support import LLAMA_8B, write_config

from pytest_fitcheck import Workload, check, profile_hardware

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm card")


@pytest.fixture
def small(tmp_path):
    shape = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4}
    return write_config(tmp_path / "small", {**LLAMA_8B, **shape, "vocab_size": 32000})


def test_the_profile_matches_torchs_own_figures():
    found, properties = profile_hardware(), torch.cuda.get_device_properties(0)
    assert (found.count, found.name) == (torch.cuda.device_count(), properties.name)
    assert found.total_bytes == properties.total_memory
    assert 0 < found.free_bytes <= found.total_bytes
    assert (found.bf16 == "native") == torch.cuda.is_bf16_supported(including_emulation=False)


def test_a_real_out_of_memory_error_heals(run, small):
    source = f"""
import pytest

@pytest.mark.fits(model={small!r}, mode="train", precision="fp16", batch_size=32, seq_len=512)
def test_it(fit):
    import torch
    assert not torch.cuda.is_initialized()
    net = fit.load(weights="random")
    net(**fit.batch(), use_cache=False).loss.backward()
    assert torch.cuda.max_memory_allocated() < 4 * 2**30
"""
    done = run("--fitcheck-probe=real", "--fitcheck-memory=4GiB", source=source, fresh=True)
    done.assert_outcomes(passed=1)
    first = done.case["attempts"][0]
    assert (done.case["verdict"], first["result"], first["source"]) == ("healed", "oom", "measured")


def test_a_device_side_assert_costs_one_attempt(run):
    source = """
import pytest

def table():
    import torch
    return torch.nn.Embedding(4, 4)

def ids(workload, device):
    import torch
    return {"input": torch.full((2,), workload.seq_len, device=device)}

@pytest.mark.parametrize("seq_len", [9, 1])
@pytest.mark.fits(model=table, inputs=ids)
def test_it(seq_len): pass
"""
    done = run("--fitcheck-probe=real", source=source, fresh=True)
    assert done.verdicts[0] in ("unknown", "invalid")
    assert done.verdicts[1] == "fits"


@pytest.mark.parametrize(
    "fields",
    [
        {"precision": "fp16"},
        {"precision": "fp16", "mode": "generate"},
        {"precision": "fp16", "mode": "train", "attention": "eager"},
        {"precision": "fp16-mixed", "mode": "train"},
        {"precision": "qlora4bit", "gradient_checkpointing": True},
    ],
    ids=str,
)
def test_simulated_matches_measured(small, fields):
    workload = Workload(small, batch_size=2, seq_len=512, **fields)
    simulated, measured = (check(workload, probe=how) for how in ("simulate", "real"))
    assert measured.source == "measured"
    assert simulated.peak_allocated_bytes == pytest.approx(measured.peak_allocated_bytes, rel=0.03)
