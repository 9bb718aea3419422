"""LoRA fine-tuning of two real models, in three precisions, under a memory cap."""

import pytest

SENTENCES = [
    "A test that is skipped on every runner covers nothing, and yet the build stays green.",
    "A test that only just fits will run out of memory on the day that you are in a hurry.",
    "A dry run replaces the guess with a figure, and the figure says where it came from.",
    "A smaller batch with more steps of accumulation gives you just the same gradients as before.",
] * 2


@pytest.mark.parametrize("precision", ["fp32", "bf16", "nf4"])
@pytest.mark.parametrize("model", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
@pytest.mark.fits(mode="train", batch_size=8, seq_len=16, lora=True, device="cpu")
def test_lora(model, precision, fit):
    from transformers import AutoTokenizer

    tokenize = AutoTokenizer.from_pretrained(model)
    ids = tokenize(
        SENTENCES, truncation=True, max_length=fit.seq_len, return_tensors="pt"
    ).input_ids
    net = fit.load()
    optimizer = fit.optimizer(net, lr=1e-3)
    adapters = [weight for name, weight in net.named_parameters() if "lora_B" in name]
    assert not any(weight.any() for weight in adapters)

    parts = list(fit.split({"input_ids": ids.to(fit.device), "labels": ids.to(fit.device)}))
    assert len(parts) == fit.grad_accum
    for part, weight in parts:
        loss = net(**part, use_cache=False).loss
        assert 0 < loss < 8  # random weights would give over 10
        (loss * weight).backward()
    optimizer.step()

    assert all(weight.any() and weight.isfinite().all() for weight in adapters)
