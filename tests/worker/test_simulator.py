"""Whole models under simulation."""

import pytest
import torch
import transformers
from architectures import CASES, small_config
from support import DEVICES, LLAMA_8B, TINY_LLAMA, measure, older, peak, simulate, write_config

from pytest_fitcheck import Workload
from pytest_fitcheck._core.units import GIB
from pytest_fitcheck._worker.simulator import generation, simulated, tracer


@pytest.mark.parametrize(("name", "mode"), CASES)
def test_a_simulated_cpu_agrees_with_the_real_one(name, mode):
    workload = Workload(small_config(name), mode=mode, batch_size=2, seq_len=48, new_tokens=3)
    # transformers 4 loops over the experts, and the figure is that of the costliest routing.
    most = 1.1 if name == "mixtral" and older("transformers", "5") else 1.01
    assert 0.99 <= peak(simulate(workload, "cpu")) / peak(measure(workload)) <= most


@pytest.mark.parametrize(
    "fields",
    [
        {"precision": "bf16-mixed", "gradient_checkpointing": True},
        {"precision": "fp16", "attention": "eager", "grad_accum": 2},
        {"precision": "int8", "lora": 4},
        {"precision": "fp4", "lora": 4, "double_quant": True},
    ],
    ids=str,
)
def test_precisions_agree_too(fields):
    workload = Workload(small_config("llama"), mode="train", batch_size=4, **fields)
    assert peak(simulate(workload, "cpu")) == pytest.approx(peak(measure(workload)), rel=0.01)


def test_the_breakdown_of_full_training(tiny):
    result = simulate(Workload(tiny, mode="train", batch_size=8), "t4")
    memory, weights = result.memory, 4 * result.model.total_parameters
    assert memory.breakdown["weights"] == pytest.approx(weights, rel=0.01)
    assert memory.breakdown["optimizer_state"] == pytest.approx(2 * weights, rel=0.01)
    assert memory.breakdown["temporaries"] >= 2 * 8_519_680  # a workspace for each thread
    assert (
        sum(memory.breakdown.values()) == memory.peak_reserved_bytes + DEVICES["t4"].context_bytes
    )
    assert list(memory.phases) == ["load", "forward", "backward", "optimizer"]
    assert max(memory.phases.values()) == memory.phases["backward"] == memory.peak_allocated_bytes


def test_the_peak_is_placed_in_its_module(tiny):
    result = simulate(Workload(tiny, mode="train", seq_len=2048, attention="eager"))
    assert result.memory.peak_module == "model.layers.1.self_attn"


def test_loading_can_be_the_peak(tmp_path):
    model = write_config(tmp_path, {**LLAMA_8B, "num_hidden_layers": 1, "vocab_size": 99})
    memory = simulate(Workload(model, precision="nf4", seq_len=1)).memory
    assert memory.phases["load"] > memory.peak_allocated_bytes
    assert memory.required_bytes > memory.phases["load"]


@pytest.mark.parametrize("name", ["llama", "mistral", "t5", "llava"])
def test_long_generation_matches_tracing_every_token(name, monkeypatch):
    workload = Workload(
        small_config(name), mode="generate", batch_size=64, seq_len=20, new_tokens=90
    )
    quick = simulate(workload)
    monkeypatch.setattr(generation, "_TRACED_IN_FULL", 90)
    exact = simulate(workload)
    caches = [result.memory.breakdown["kv_cache"] for result in (quick, exact)]
    assert 0 < caches[0] == pytest.approx(caches[1], rel=0.005)
    assert peak(quick) == pytest.approx(peak(exact), rel=0.005)
    assert "traced at 9 lengths" in " ".join(quick.notes)


def test_a_prequantized_checkpoint_is_right_or_unknown(tmp_path):
    def stored(name, settings):
        return Workload(write_config(tmp_path / name, {**TINY_LLAMA, **settings}))

    nf4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    result = simulate(stored("a", {"quantization_config": nf4}))
    on_the_fly = simulate(stored("b", {}).replace(precision="nf4", compute_dtype="fp32"))
    assert result.defaults["precision"] == "nf4"
    assert result.memory.breakdown["weights"] <= on_the_fly.memory.breakdown["weights"]
    other = simulate(stored("c", {"quantization_config": {"quant_method": "hqq", "bits": 4}}))
    assert other.outcome == "unknown"
    assert "hqq" in other.message


def pretrained_8bit():
    settings = transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.AutoModelForCausalLM.from_pretrained(
        FOLDERS[-1], quantization_config=settings, dtype=torch.float16, device_map="cuda"
    )


FOLDERS = []


def test_a_model_function_may_call_from_pretrained(tiny):
    FOLDERS.append(tiny)  # it has no weights
    by_fields = Workload(tiny, precision="int8", compute_dtype="fp16")
    assert peak(simulate(Workload(pretrained_8bit))) == peak(simulate(by_fields))


def test_cards_that_choose_the_same_kernels_share_a_trace(tiny, monkeypatch):
    traced, trace = [], simulated._trace
    monkeypatch.setattr(simulated, "_trace", lambda *a, **k: traced.append(a[1]) or trace(*a, **k))
    for card in ("a100-80gb", "l4", "t4", "v100-16gb"):
        simulate(Workload(tiny, precision="fp16"), card, GIB, "one identity")
    assert traced == [DEVICES["a100-80gb"], DEVICES["t4"]]


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize(("repeats", "outcome"), [(100, "ok"), (2000, "unknown")])
def test_a_loop_of_one_operator_stops_at_the_cap(monkeypatch, device, repeats, outcome):
    def step(model, batch, optimizer):
        for _ in range(repeats):
            torch.ones(8, device=device)

    monkeypatch.setattr(tracer, "MAX_EVENTS", 2000)
    workload = Workload(lambda: torch.nn.Linear(8, 8), step=step)
    result = simulate(workload, "t4" if device == "cuda" else "cpu")
    assert result.outcome == outcome, result.message
    if outcome == "unknown":
        assert "over 1,000 allocations" in result.message


VISION = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TEXT = {**VISION, "vocab_size": 999, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "gemma3",
            {
                "text_config": TEXT,
                "vision_config": VISION,
                "mm_tokens_per_image": 49,
                "image_token_index": 9,
            },
        ),
        (
            "idefics3",
            {
                "text_config": {**TEXT, "pad_token_id": 0},
                "vision_config": {**VISION, "patch_size": 28},
                "image_token_id": 9,
            },
        ),
        (
            "qwen2_vl",
            {
                "vision_config": {"depth": 1, "hidden_size": 8192},
                "text_config": {
                    "num_hidden_layers": 1,
                    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
                },
            },
        ),
        ("wav2vec2", {"num_hidden_layers": 1}),
        ("audio-spectrogram-transformer", {"num_hidden_layers": 1}),
    ],
)
def test_other_modalities_get_inputs_that_train_all_of_the_model(name, settings):
    result = simulate(
        Workload(transformers.AutoConfig.for_model(name, **settings), mode="train"), "h200"
    )
    assert result.outcome == "ok", result.message
    breakdown = result.memory.breakdown
    assert breakdown["optimizer_state"] == pytest.approx(2 * breakdown["weights"], rel=0.06)
