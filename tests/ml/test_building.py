"""What the dry run builds is what the test loads."""

import functools
import os

import pytest
import torch
import transformers
from architectures import ENCODERS, GENERATING, small_config
from support import TINY_LLAMA, measure, older, peak, simulate

from pytest_fitcheck import Workload, check, load

CONFIGS = {
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(TINY_LLAMA)),
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=99)
    ),
    "t5": lambda: transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            d_model=64, d_ff=64, d_kv=32, num_heads=2, num_layers=1, vocab_size=99
        )
    ),
}


def structure(model):
    modules = [(name, type(module)) for name, module in model.named_modules()]
    return modules, [
        (name, weight.shape, weight.dtype, model.training and weight.requires_grad)
        for name, weight in model.named_parameters()
    ]


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(
    "fields",
    [
        {"precision": "fp16"},
        {"precision": "nf4", "lora": 4, "double_quant": True, "gradient_checkpointing": True},
        {"precision": "int8", "compute_dtype": "bf16"},
    ],
    ids=["fp16", "qlora", "int8"],
)
@pytest.mark.filterwarnings("error::UserWarning", "error::FutureWarning")
def test_random_and_pretrained_weights_give_the_same_structure(tmp_path, name, fields):
    CONFIGS[name]().save_pretrained(tmp_path)
    workload = Workload(tmp_path, device="cpu", **fields)
    assert structure(load(workload, weights="random")) == structure(load(workload))


def test_load_gives_the_pretrained_weights_and_never_a_pickle(tmp_path):
    original = CONFIGS["llama"]()
    original.save_pretrained(tmp_path)
    workload = Workload(tmp_path, device="cpu")
    assert torch.equal(load(workload).lm_head.weight, original.lm_head.weight)
    assert measure(workload.replace(probe_weights="pretrained")).outcome == "ok"
    (tmp_path / "model.safetensors").unlink()
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(OSError, match="safetensors"):
        load(workload)


def test_a_config_gets_the_models_own_initialisation_and_stays_untouched():
    config = transformers.LlamaConfig.from_dict({**TINY_LLAMA, "initializer_range": 0.5})
    model = load(Workload(config, precision="bf16", device="cpu"))
    assert model.lm_head.weight.float().std().item() == pytest.approx(0.5, rel=0.05)
    assert model.model.rotary_emb.inv_freq[0] == 1
    assert config.dtype is None


def test_mixed_precision_keeps_fp32_weights_and_autocasts(tiny):
    model = load(Workload(tiny, precision="bf16-mixed", lora=2, device="cpu"), weights="random")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert model(input_ids=torch.ones(1, 4, dtype=torch.long)).logits.dtype == torch.bfloat16


def perceptron():
    return torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh(), torch.nn.Linear(256, 8))


def rows(workload, device):
    return {"input": torch.randn(workload.batch_size, 256)}


@pytest.mark.parametrize("fields", [{}, {"mode": "train"}, {"precision": "qlora4bit"}])
def test_a_plain_module_takes_every_field(fields):
    workload = Workload(perceptron, inputs=rows, batch_size=64, **fields)
    assert peak(simulate(workload, "cpu")) == pytest.approx(peak(measure(workload)), rel=0.01)


@pytest.mark.parametrize("optimizer", ["adamw", "adamw_fused", "adamw_8bit", "adafactor", "sgd"])
def test_each_optimizer_is_simulated_as_it_runs(tiny, optimizer):
    workload = Workload(tiny, mode="train", optimizer=optimizer, seq_len=8)
    if optimizer == "adamw_8bit" and older("bitsandbytes", "0.50"):
        assert check(workload, target="cpu").verdict == "unsupported"
        return
    assert peak(simulate(workload, "cpu")) == pytest.approx(peak(measure(workload)), rel=0.01)


@pytest.mark.parametrize("name", ["wav2vec2", "t5", "gpt2", "vit", "mixtral", "mamba"])
def test_random_weights_are_those_that_transformers_gives_from_the_same_seed(name):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    listed = name in GENERATING | ENCODERS
    config = small_config(name) if listed else transformers.AutoConfig.for_model(name, **sizes)
    torch.manual_seed(0)
    ours = load(Workload(config, device="cpu"), weights="random")
    torch.manual_seed(0)
    theirs = type(ours)._from_config(config)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_a_model_too_large_to_build_in_ram_gets_finite_weights_too(monkeypatch):
    monkeypatch.setattr("pytest_fitcheck._ml.models.build._BUILT_IN_RAM", 0)
    model = load(Workload(transformers.Wav2Vec2Config(num_hidden_layers=1), device="cpu"))
    assert model(torch.randn(1, 4000)).logits.isfinite().all()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_with_a_byte_order_mark_reads_like_a_clean_one(tmp_path, encoding):
    original = CONFIGS["llama"]()
    original.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text(), encoding=encoding)
    workload = Workload(tmp_path, device="cpu")
    assert check(workload).verdict == "fits"
    assert torch.equal(load(workload).lm_head.weight, original.lm_head.weight)


@pytest.mark.skipif(not hasattr(transformers, "Qwen3_5Config"), reason="needs Qwen3.5")
def test_the_language_model_of_a_quantized_composite_keeps_its_quantization(tmp_path):
    text = {**TINY_LLAMA, "num_hidden_layers": 1, "layer_types": ["full_attention"], "head_dim": 16}
    del text["model_type"], text["architectures"]
    vision = {
        "depth": 1,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_heads": 2,
        "out_hidden_size": 64,
    }
    cls = transformers.Qwen3_5ForConditionalGeneration
    cls(transformers.Qwen3_5Config(text_config=text, vision_config=vision)).save_pretrained(
        tmp_path / "dense"
    )
    four_bit = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    packed = cls.from_pretrained(tmp_path / "dense", quantization_config=four_bit, device_map="cpu")
    packed.save_pretrained(tmp_path / "nf4")
    model = load(Workload(tmp_path / "nf4", task="causal-lm", device="cpu"))
    assert model.model.layers[0].mlp.up_proj.weight.dtype == torch.uint8


@pytest.mark.parametrize("asked", [None, "1"])
def test_a_load_takes_one_tensor_at_a_time_and_no_hub_kernels_unless_asked(
    tmp_path, monkeypatch, asked
):
    CONFIGS["llama"]().save_pretrained(tmp_path)
    if asked:
        monkeypatch.setenv("USE_HUB_KERNELS", asked)
    else:
        monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    cls, seen = transformers.LlamaForCausalLM, {}
    original = cls.from_pretrained

    @functools.wraps(original)
    def from_pretrained(*args, **options):
        seen.update(options, serial=os.environ.get("HF_DEACTIVATE_ASYNC_LOAD"))
        return original(*args, **{**options, "use_kernels": False})

    monkeypatch.setattr(cls, "from_pretrained", from_pretrained)
    load(Workload(tmp_path, precision="nf4", device="cpu"))
    assert seen["serial"] == "1"
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ
    assert seen.get("use_kernels") is (None if asked else False)
    notes = simulate(Workload(tmp_path)).notes
    assert any("kernels from the Hub" in note for note in notes) == bool(asked)


def test_a_config_that_is_a_plain_dict_is_left_alone():
    from pytest_fitcheck._ml.steps.steps import _disable_layer_drop

    model = torch.nn.Linear(1, 1)
    model.config, model.layerdrop = {"layerdrop": 0.5}, 0.5
    _disable_layer_drop(model)
    assert (model.config, model.layerdrop) == ({"layerdrop": 0.5}, 0)
