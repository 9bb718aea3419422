"""Fine-tuning real models on a card. A plan reads their configs, and needs no card or weights.

The folder qwen2.5-7b has the sizes that the Qwen team publishes for Qwen/Qwen2.5-7B.
"""

import pytest

pytestmark = pytest.mark.fits(mode="train", device="cuda")


def train_one_step(net, fit):
    optimizer = fit.optimizer(net)
    for _ in range(fit.grad_accum):
        loss = net(**fit.batch(), use_cache=False).loss
        assert loss.isfinite()
        (loss / fit.grad_accum).backward()
    optimizer.step()


@pytest.mark.fits("facebook/bart-large-cnn", precision="fp16-mixed", batch_size=8, seq_len=1024)
def test_summarizer(fit):
    train_one_step(fit.load(), fit)


@pytest.mark.parametrize("precision", ["fp16", "nf4"])
@pytest.mark.fits("qwen2.5-7b", lora=True, seq_len=512)
def test_lora(precision, fit):
    train_one_step(fit.load(weights="random"), fit)
