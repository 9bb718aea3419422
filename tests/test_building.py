"""What the dry run builds is what the test loads."""

import pytest
import torch
import transformers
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
