"""Experts, adapters and quantized weights over ranks, and layers over cards."""

import subprocess
import sys

import pytest
from architectures import small_config
from support import older, on_cards, peak, posix, simulate, virtual_gpu

from pytest_fitcheck import InvalidInput, Workload, check

WIDE = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 4, "vocab_size": 4000}
WIDE |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}
has_ep_plan = pytest.mark.skipif(older("transformers", "5.20"), reason="needs Mixtral's ep_plan")


def spread(parallel, **fields):
    mixture = {"num_local_experts": 8} if parallel.endswith("ep") else {}
    config = small_config("mixtral" if mixture else "llama", **WIDE, **mixture)
    usual = {"mode": "train", "precision": "bf16", "seq_len": 256, "batch_size": 2, "gpus": 4}
    return Workload(config, parallel=parallel, heal=False, **usual | fields)


@virtual_gpu
@pytest.mark.parametrize(
    ("parallel", "fields"),
    [
        ("ddp", {}),
        ("fsdp", {}),
        ("fsdp", {"overlap": True}),
        ("fsdp", {"precision": "qlora4bit"}),
        ("fsdp", {"mode": "generate", "lora": True, "new_tokens": 2}),
        ("tp", {"lora": True, "lora_targets": "all-linear"}),
        pytest.param("ep", {}, marks=has_ep_plan),
        pytest.param("fsdp+ep", {"ep_size": 2}, marks=has_ep_plan),
        ("device_map", {}),
        ("device_map", {"precision": "qlora4bit", "gradient_checkpointing": True}),
    ],
)
def test_the_virtual_gpu_confirms_a_split_model_and_meta_agrees(parallel, fields):
    workload = spread(parallel, **fields)
    virtual, meta = (check(workload, target="4xa100-40gb", probe=p) for p in ("auto", "simulate"))
    assert (virtual.verdict, virtual.engine) == ("fits", "virtual"), virtual.notes
    assert meta.peak_allocated_bytes == pytest.approx(virtual.peak_allocated_bytes, rel=0.01)
    assert meta.peak_reserved_bytes == pytest.approx(virtual.peak_reserved_bytes, rel=0.03)
    assert meta.breakdown.keys() == virtual.breakdown.keys()


@virtual_gpu
@pytest.mark.slow
def test_compiled_tensor_parallelism_overlaps_on_the_virtual_gpu():
    config = small_config("llama", **WIDE | {"num_hidden_layers": 1})
    decision = check(spread("tp", compile=True, overlap=True).replace(model=config), target="4xl4")
    assert (decision.verdict, decision.engine) == ("fits", "virtual"), decision.notes


def test_buckets_and_gathered_parameters_have_their_own_names():
    replica = simulate(spread("ddp")).memory.breakdown
    assert replica["buckets"] == pytest.approx(replica["weights"], rel=0.05)
    usual, overlapped = (
        simulate(spread("fsdp", mode="inference", overlap=o)) for o in (False, True)
    )
    gathered = [result.memory.breakdown["gathered_parameters"] for result in (usual, overlapped)]
    assert 0 < gathered[0] < gathered[1]
    assert peak(usual) < peak(overlapped)
    assert "buckets" not in simulate(spread("tp")).memory.breakdown


@has_ep_plan
def test_experts_are_judged_balanced_and_the_worst_is_noted():
    workload = spread("ep", batch_size=64)
    balanced = check(workload, target="4xl4", probe="simulate")
    capped = check(workload, target="4xl4", probe="simulate", memory=balanced.required_bytes)
    assert capped.verdict == "fits"
    assert "which does not fit" in capped.notes[-1]
    assert "which fits too" in balanced.notes[-1]


@has_ep_plan
def test_a_split_model_heals_safely():
    workload = spread("fsdp+ep", ep_size=2, overlap=True, batch_size=64).replace(heal="safe")
    decision = check(workload, target="4xl4", probe="simulate", memory="4GiB")
    assert (decision.verdict, *decision.changes) == ("healed", "batch_size", "grad_accum")


def test_what_cannot_be_split_says_why():
    dense = spread("ep").replace(model=small_config("llama"))
    for workload, outcome, words in [
        (dense, "invalid", "has no experts"),
        (spread("tp", precision="qlora4bit"), "unknown", "cannot split nf4"),
        (spread("fsdp", precision="int8", lora=True), "unknown", "int8 weights cannot be sharded"),
        (spread("tp", lora={"use_dora": True}), "unknown", "only plain LoRA"),
    ]:
        result = simulate(workload)
        assert (result.outcome, words in result.message) == (outcome, True), result.message
    for fields, words in [
        ({"parallel": "fsdp+ep", "gpus": 4}, "needs ep_size"),
        ({"parallel": "fsdp+ep", "gpus": 4, "ep_size": 3}, "does not divide"),
        ({"parallel": "ep", "gpus": 4, "ep_size": 2}, "only for"),
        ({"overlap": True}, "needs ranks"),
        ({"parallel": "device_map", "gpus": 2, "device": "cpu"}, "needs cards"),
    ]:
        with pytest.raises(InvalidInput, match=words):
            Workload(**fields)


@has_ep_plan
def test_experts_that_the_ranks_do_not_divide_are_invalid():
    result = simulate(spread("ep", gpus=3))
    assert result.outcome == "invalid"
    assert "3 expert-parallel ranks do not divide the 8 experts" in result.message


def test_a_card_never_holds_the_whole_of_a_sharded_4_bit_model(llama_8b):
    workload = Workload(llama_8b, precision="qlora4bit", parallel="fsdp", gpus=8)
    assert simulate(workload).memory.phases["load"] < 3.5 * 2**30  # of 5.6 GiB


def test_a_device_map_is_judged_by_its_fullest_card_and_may_not_spill(llama_8b):
    workload = Workload(llama_8b, gpus=2, precision="fp16", heal=False)
    assert 'parallel="device_map"' in check(workload, target="2xt4", probe="simulate").reason
    mapped = workload.replace(parallel="device_map")
    decision = check(mapped, target="2xt4", probe="simulate")
    assert decision.verdict == "fits", decision.reason
    assert 7.4 * 2**30 < decision.breakdown["weights"] < 9 * 2**30
    spilled = check(mapped.replace(precision="fp32"), target="2xt4", probe="simulate")
    assert spilled.verdict == "too_big"
    assert "would go to the CPU" in spilled.reason
    assert "4 such cards would hold it" in spilled.reason


@virtual_gpu
def test_load_spreads_the_layers_as_transformers_does(pytester):
    script = pytester.makepyfile("""
import torch, transformers
from pytest_fitcheck import Workload, load

config = transformers.LlamaConfig(hidden_size=64, intermediate_size=128, num_hidden_layers=8,
    num_attention_heads=4, vocab_size=100)
transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
auto = transformers.AutoModelForCausalLM.from_pretrained("model", device_map="auto")
ids = torch.arange(8, device="cuda")[None]
workload = Workload("model", parallel="device_map", gpus=2)
cards = lambda model: [parameter.device.index for parameter in model.parameters()]
assert cards(auto) == cards(load(workload)) == cards(load(workload, weights="random"))
assert set(cards(auto)) == {0, 1}
torch.testing.assert_close(load(workload)(ids).logits, auto(ids).logits)
""")
    done = subprocess.run(on_cards("2xt4", sys.executable, script), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


SAME_GRADIENTS = """
import sys, torch, torch.distributed as dist
from transformers import AutoConfig
from pytest_fitcheck import Workload, load

SHAPE = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, head_dim=16, vocab_size=64)
LORA = dict(lora={"init_lora_weights": False}, lora_targets="all-linear")
CASES = {
    "experts": [
        ("mixtral", dict(num_local_experts=4), {}, dict(parallel="ep")),
        ("mixtral", dict(num_local_experts=4), {}, dict(parallel="fsdp+ep", ep_size=2)),
        ("mixtral", dict(num_local_experts=4), {}, dict(parallel="fsdp+ep", ep_size=1)),
        ("gpt_oss", dict(num_local_experts=8, num_experts_per_tok=1), {}, dict(parallel="ep")),
    ],
    "adapters": [
        ("llama", {}, LORA, dict(parallel="tp")),
        ("llama", {}, dict(LORA, precision="nf4"), dict(parallel="fsdp", overlap=True)),
    ],
}

def loss_and_gradients(config, ids, **fields):
    torch.manual_seed(0)
    net = load(Workload(config, mode="train", device="cpu", **fields))
    loss = net(input_ids=ids, labels=ids).loss
    loss.backward()
    trained = {name: p.grad for name, p in net.named_parameters() if p.requires_grad}
    return loss.detach(), {n: getattr(g, "full_tensor", g.clone)() for n, g in trained.items()}

def rank(number, store, kind):
    dist.init_process_group("gloo", init_method=store, rank=number, world_size=2)
    for name, more, fields, split in CASES[kind]:
        config = AutoConfig.for_model(name, **SHAPE, **more)
        # With so few tokens, one rank's experts sometimes get none.
        ids = torch.tensor([[1, 2], [1, 5]]) if name == "gpt_oss" else torch.arange(32).view(2, 16)
        own = ids if split["parallel"] == "tp" else ids[number : number + 1]
        loss, gradients = loss_and_gradients(config, own, gpus=2, **fields, **split)
        dist.all_reduce(loss)
        whole = loss_and_gradients(config, ids, **fields)
        torch.testing.assert_close((loss / 2, gradients), whole, msg=lambda text: f"{split} {text}")
    dist.destroy_process_group()

if __name__ == "__main__":
    torch.multiprocessing.spawn(rank, sys.argv[1:], nprocs=2)
"""


@posix
@pytest.mark.parametrize("kind", [pytest.param("experts", marks=has_ep_plan), "adapters"])
def test_two_real_ranks_give_the_unsharded_loss_and_gradients(pytester, kind):
    store = (pytester.path / "store").as_uri()
    assert pytester.run(sys.executable, pytester.makepyfile(SAME_GRADIENTS), store, kind).ret == 0
