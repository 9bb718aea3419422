import re
import sys

import pytest
from architectures import small_config
from support import simulate

from pytest_fitcheck import Workload, check, load

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the launcher needs POSIX signals")


def two_ranks(parallel, **fields):
    fields = {"mode": "train", "batch_size": 2, "gpus": 2, "device": "cpu", **fields}
    return Workload(small_config("llama"), parallel=parallel, **fields)


@pytest.mark.parametrize(
    ("parallel", "fields"),
    [
        ("ddp", {}),
        ("fsdp", {}),
        pytest.param("tp", {"loss_parallel": True}, marks=pytest.mark.slow),
    ],
)
def test_a_simulated_rank_matches_two_real_ones(parallel, fields):
    simulated, real = (
        check(two_ranks(parallel, **fields), probe=how) for how in ("simulate", "real")
    )
    assert real.verdict == "fits", real.reason
    assert real.source == "measured"
    assert simulated.peak_allocated_bytes == pytest.approx(real.peak_allocated_bytes, rel=0.05)


def test_the_mesh_divides_the_weights():
    def weights(parallel, **fields):
        memory = simulate(two_ranks(parallel, **fields), "cpu").memory
        return memory.breakdown["optimizer_state"] / 2

    whole = weights("ddp")
    assert weights("fsdp", gpus=4) == pytest.approx(whole / 4, rel=0.02)
    assert whole / 4 < weights("fsdp+tp", gpus=4, tp_size=2) < weights("tp") < whole


def test_a_plan_for_an_8b_model(llama_8b):
    workload = Workload(llama_8b, mode="train", seq_len=1024, parallel="fsdp", gpus=8, heal=False)
    eight = check(workload, target="8xa100-40gb", probe="simulate")
    assert eight.verdict == "fits"
    assert eight.breakdown["context"] > 2**30
    assert check(workload, target="4xa100-40gb").verdict == "unsupported"
    one = check(workload.replace(gpus=1), target="a100-40gb", probe="simulate")
    assert one.verdict == "too_big"
    assert re.search("; [24] such cards would hold it", one.reason)


def test_a_replica_generates():
    assert simulate(two_ranks("ddp", mode="generate", new_tokens=2), "cpu").outcome == "ok"


def test_what_cannot_be_spread():
    assert "do not divide num_key_value_heads=2" in check(two_ranks("tp", gpus=4)).reason
    assert check(two_ranks("tp", gpus=4)).verdict == "invalid"
    assert check(two_ranks("tp").replace(model=small_config("gpt2"))).verdict == "unsupported"
    with pytest.raises(ValueError, match="call init_process_group first"):
        load(two_ranks("fsdp"))
    with pytest.raises(ValueError, match="needs gpus"):
        Workload(parallel="ddp")


def test_a_rank_that_fails_ends_them_all(run):
    source = """
import os, pytest, torch

def layer(): return torch.nn.Linear(2, 2)

def step(model, batch, optimizer):
    if torch.distributed.get_rank() == 1:
        {}["missing"]
    torch.distributed.barrier()

@pytest.mark.fits(model=layer, step=step, mode="train", parallel="ddp", gpus=2, device="cpu")
def test_it(): pass
"""
    case = run("--fitcheck-probe=real", source=source).case
    assert case["verdict"] == "invalid"
    assert case["reason"].startswith("on rank 1, KeyError: 'missing' at test_it.py:7")


def test_load_inside_a_process_group_gives_the_unsharded_loss(pytester):
    script = pytester.makepyfile("""
import sys, torch, torch.distributed as dist
from transformers import Qwen3Config
from pytest_fitcheck import Workload, load

def loss_and_norm(**fields):
    config = Qwen3Config(hidden_size=32, intermediate_size=32, num_hidden_layers=1, head_dim=8,
        num_attention_heads=4, num_key_value_heads=2, vocab_size=64, tie_word_embeddings=True)
    torch.manual_seed(0)
    net = load(Workload(config, mode="train", device="cpu", **fields))
    ids = torch.arange(16)[None]
    loss = net(input_ids=ids, labels=ids).loss
    loss.backward()
    whole = [getattr(p.grad, "full_tensor", p.grad.clone)() for p in net.parameters()]
    return torch.stack([loss, *(gradient.norm() for gradient in whole)])

def rank(number, store):
    dist.init_process_group("gloo", init_method=store, rank=number, world_size=2)
    for parallel in ("ddp", "fsdp", "tp"):
        torch.testing.assert_close(loss_and_norm(parallel=parallel, gpus=2), loss_and_norm())
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(rank, [sys.argv[1]], nprocs=2)
""")
    result = pytester.run(sys.executable, script, (pytester.path / "store").as_uri())
    assert result.ret == 0


@pytest.mark.slow
def test_compiled_fsdp_runs_on_two_real_ranks():
    workload = two_ranks("fsdp", compile="fullgraph", seq_len=8)
    decision = check(
        workload.replace(model=small_config("llama", num_hidden_layers=1)), probe="real"
    )
    assert decision.verdict == "fits", decision.reason
    assert "the step ran no compiled code" not in decision.notes
