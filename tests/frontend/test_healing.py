"""Healing on real models, and what the report says of it."""

import pytest
import torch
import transformers
import yaml
from architectures import small_config

from pytest_fitcheck import Fit, FitcheckError, Workload, check, profile_model

GPT2 = "openai-community/gpt2"


@pytest.mark.parametrize(
    ("model", "fields", "verdict", "changes"),
    [
        (GPT2, {"seq_len": 2048, "heal": True}, "invalid", {}),
        (GPT2, {"seq_len": 2048, "heal": ["seq_len"]}, "healed", {"seq_len": 1024}),
        (
            GPT2,
            {"seq_len": 1024, "mode": "generate", "new_tokens": 3, "heal": ["seq_len"]},
            "healed",
            {"seq_len": 1022},
        ),
        (
            "FacebookAI/roberta-base",
            {"seq_len": 514, "heal": ["seq_len"]},
            "healed",
            {"seq_len": 512},
        ),
        ("google-t5/t5-small", {"seq_len": 1024}, "fits", {}),
        (
            GPT2,
            {"lora": True, "lora_targets": ["q_proj"], "heal": ["lora_targets"]},
            "healed",
            {"lora_targets": ("c_attn",)},
        ),
        (GPT2, {"attention": "flash_attention_2", "heal": True}, "healed", {"attention": "sdpa"}),
    ],
)
def test_real_models(model, fields, verdict, changes):
    decision = check(Workload(model, **fields), target="t4")
    assert (decision.verdict, decision.changes) == (verdict, changes), decision.reason


def test_a_mistake_names_the_fix_and_the_heal_that_allows_it():
    decision = check(Workload(GPT2, lora=True, lora_targets=["q_proj"]), target="t4")
    assert decision.verdict == "invalid"
    assert decision.reason.endswith('lora_targets=["c_attn"] fits with heal=["lora_targets"]')


def test_attention_falls_back_twice():
    workload = Workload(small_config("bloom"), attention="flash_attention_2", heal=["attention"])
    decision = check(workload, target="t4")
    assert [a.workload.attention for a in decision.attempts] == [
        "flash_attention_2",
        "sdpa",
        "eager",
    ]


@pytest.mark.parametrize(
    ("name", "limit", "targets", "modality"),
    [
        ("llama", None, ("q_proj", "v_proj"), "text"),
        ("gpt2", 1024, ("c_attn",), "text"),
        ("phi3", None, ("qkv_proj",), "text"),
        ("bloom", None, ("query_key_value",), "text"),
        ("opt", 2048, ("q_proj", "v_proj"), "text"),
        ("t5", None, ("q", "v"), "text"),
        ("bert", 512, ("query", "value"), "text"),
        ("roberta", 510, ("query", "value"), "text"),
        ("whisper", 448, ("q_proj", "v_proj"), "audio"),
        ("llava", None, ("q_proj", "v_proj"), "multimodal"),
    ],
)
def test_the_model_profile(name, limit, targets, modality):
    found = profile_model(small_config(name))
    assert (found.max_seq_len, tuple(sorted(found.lora_targets)), found.modality) == (
        limit,
        targets,
        modality,
    )
    assert not found.mixture_of_experts


def test_parameter_counts():
    gpt2 = profile_model(GPT2, lora=4)
    assert (gpt2.total_parameters, gpt2.trainable_parameters) == (
        124_439_808,
        12 * 4 * (768 + 2304),
    )
    mixtral = profile_model(transformers.MixtralConfig())
    assert mixtral.mixture_of_experts
    assert (mixtral.total_parameters, mixtral.active_parameters) == (46_702_792_704, 12_879_925_248)
    with pytest.raises(FitcheckError, match="not a Hub id"):
        profile_model("./nowhere")


@pytest.mark.parametrize("name", ["llama", "bert", "t5"])
def test_a_healed_step_gives_the_same_gradients_on_unequal_padding(name):
    dropouts = {
        "bert": ("hidden_dropout_prob", "attention_probs_dropout_prob"),
        "t5": ("dropout_rate",),
    }
    config = small_config(name, **dict.fromkeys(dropouts.get(name, ()), 0.0))
    workload = Workload(config, mode="train", batch_size=8, seq_len=64, device="cpu")
    healed = check(workload, memory=int(check(workload).required_bytes * 0.75), probe="real")
    assert healed.effective.grad_accum > 1

    torch.manual_seed(0)
    ids = torch.randint(4, 500, (8, 64))
    mask = torch.arange(64) < torch.tensor([[64], [60], [50], [64], [3], [9], [1], [1]])
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~mask, -100)}

    def gradients(fit, weigh=lambda weight: weight):
        torch.manual_seed(1)
        net = fit.load()
        for part, weight in fit.split(batch):
            (net(**part).loss * weigh(weight)).backward()
        return torch.cat([p.grad.flatten() for p in net.parameters() if p.grad is not None])

    whole, fit = gradients(Fit(workload)), Fit(healed.effective)
    torch.testing.assert_close(gradients(fit), whole, rtol=1e-4, atol=1e-5)
    assert not torch.allclose(gradients(fit, lambda _: 1 / fit.grad_accum), whole, atol=1e-3)


def test_the_report_warns_of_a_fallback_that_was_not_read(run, tiny):
    source = f"""
import pytest
pytestmark = pytest.mark.fits(model={tiny!r}, mode="train", batch_size=16)

def test_reads_nothing(fit): pass
def test_reads_half(fit): fit.batch()
def test_reads_all(fit): assert fit.batch_size * fit.grad_accum == 16
"""
    done = run("--fitcheck-memory=24MiB", source=source)
    lead = "the fallback did not reach the test: it never read"
    warnings = [[f"{lead} batch_size, grad_accum"], [f"{lead} grad_accum"], []]
    assert [case["warnings"] for case in done.cases] == warnings
    assert f"warning: {lead} grad_accum" in done.text


def test_siblings_and_patches(run, pytester, tiny):
    source = f"""
import pytest

@pytest.mark.parametrize("label", ["no: é"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.fits(model={tiny!r}, heal=["precision"])
def test_it(precision, label):
    assert precision == "fp16"
"""
    done = run("--fitcheck-target=t4", "--fitcheck-patch=out/patch.yaml", source=source)
    done.assert_outcomes(passed=2)
    assert done.cases[0]["warnings"][0].startswith("it now repeats test_it[fp16-")
    assert '@pytest.mark.fits(precision="fp16")' in done.out
    assert yaml.safe_load((pytester.path / "out/patch.yaml").read_text())["patches"] == [
        {"nodeid": done.cases[0]["nodeid"], "target": "t4", "fits": {"precision": "fp16"}}
    ]


def test_split_takes_nested_listed_and_broadcast_values():
    ids = torch.zeros(4, 3)
    labels = [[1, 1, 1], [1, 1, -100], [1, -100, -100], [-100] * 3]
    batch = {"more": {"ids": ids.numpy()}, "positions": ids[:1], "labels": labels, "flag": True}
    parts = list(Fit(Workload(batch_size=2)).split(batch))
    assert [weight for _, weight in parts] == [5 / 6, 1 / 6]
    last = parts[1][0]
    assert (len(last["more"]["ids"]), len(last["positions"]), last["labels"]) == (2, 1, labels[2:])
