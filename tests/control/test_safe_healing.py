"""A safe heal keeps the gradients and the buffers of the whole batch."""

import pytest
import torch
from architectures import small_config
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICES
from torch import nn
from transformers import AutoConfig

from pytest_fitcheck import Fit, Workload, check
from pytest_fitcheck._core.fields import TASKS
from pytest_fitcheck._worker.simulator.safety import check_safety

ROWS, LENGTH = 4, 24
AUDIO = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "conv_dim": (8, 8),
    "conv_kernel": (80, 40),
    "conv_stride": (80, 40),
    "num_conv_pos_embeddings": 4,
    "num_conv_pos_embedding_groups": 2,
    "mask_time_prob": 0.0,
}
SPLIT, CHECKPOINT = "batch_size", "gradient_checkpointing"
# A task, a model, changes to its config, and the fields that safe healing must leave alone.
CASES = [
    ("causal-lm", "llama", {}, set()),
    ("causal-lm", "bart", {}, set()),
    ("causal-lm", "mixtral", {}, set()),
    ("causal-lm", "mixtral", {"output_router_logits": True}, {SPLIT}),
    ("masked-lm", "bert", {}, set()),
    ("seq2seq", "t5", {}, set()),
    ("sequence-classification", "roberta", {}, set()),
    ("sequence-classification", "gpt2", {"num_labels": 1}, set()),
    ("token-classification", "bert", {}, set()),
    ("question-answering", "bert", {}, set()),
    ("feature-extraction", "bert", {}, {SPLIT}),
    ("image-classification", "vit", {}, set()),
    ("image-classification", "resnet", {}, {SPLIT, CHECKPOINT}),
    ("image-text-to-text", "llava", {}, set()),
    ("speech-seq2seq", "whisper", {}, set()),
    ("audio-classification", "wav2vec2", {}, set()),
    ("audio-classification", "wav2vec2-conformer", {}, {SPLIT, CHECKPOINT}),
    ("ctc", "wav2vec2", {"ctc_loss_reduction": "mean"}, set()),
    ("ctc", "wav2vec2", {"ctc_loss_reduction": "sum"}, {SPLIT}),
]


def without_dropout(name, changes):
    audio = name.startswith("wav2vec2")
    config = (
        AutoConfig.for_model(name, **AUDIO, **changes) if audio else small_config(name, **changes)
    )
    for key, value in vars(config).items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    return config


def test_the_cases_cover_every_task():
    assert {task for task, *_ in CASES} == set(TASKS)


@pytest.mark.parametrize(("task", "name", "changes", "unsafe"), CASES)
def test_what_safe_healing_may_change_keeps_the_numbers(task, name, changes, unsafe):
    config = without_dropout(name, changes)
    whole = Workload(config, task=task, mode="train", batch_size=ROWS, seq_len=LENGTH, device="cpu")
    assert set(check_safety(whole, DEVICES["cpu"]).unsafe) == unsafe

    def step(workload, batch):
        torch.manual_seed(1)
        fit = Fit(workload)
        net = fit.load()
        for part, weight in fit.split(batch):
            output = net(**part)
            loss = output[0][..., 0].mean() if task == "feature-extraction" else output.loss
            (loss * weight).backward()
        return [p.grad for p in net.parameters() if p.grad is not None], list(net.buffers())

    @settings(max_examples=4)
    @given(
        st.lists(st.integers(2, LENGTH), min_size=ROWS, max_size=ROWS, unique=True),
        st.sampled_from([ROWS] if SPLIT in unsafe else [1, 2]),
        st.just(False) if CHECKPOINT in unsafe else st.booleans(),
    )
    def compare(lengths, rows, checkpointing):
        torch.manual_seed(sum(lengths))
        batch, padding = Fit(whole).batch(), torch.arange(LENGTH) >= torch.tensor(lengths)[:, None]
        if "labels" in batch and batch["labels"].shape == padding.shape:
            batch["labels"] = batch["labels"].masked_fill(padding, -100)
        if task == "question-answering":  # an answer that was cut off
            batch["start_positions"][0] = batch["end_positions"][0] = LENGTH + 1
        healed = whole.replace(
            batch_size=rows, grad_accum=ROWS // rows, gradient_checkpointing=checkpointing
        )
        torch.testing.assert_close(step(healed, batch), step(whole, batch), rtol=1e-3, atol=1e-4)

    compare()


def layers():
    return nn.Sequential(nn.Linear(64, 256), nn.Dropout(0.5), nn.Linear(256, 8))


def normalised():
    return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(64, 256)))


def batch_statistics():
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), _Centred(), nn.GELU())


class _Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def rows(workload, device):
    return {"input": torch.ones(workload.batch_size, 64, device=device)}


def summed(model, batch, optimizer):
    model(**batch).square().sum().backward()


def contrastive(model, batch, optimizer):
    output = model(**batch)
    (output @ output.T).logsumexp(1).mean().backward()


def hardest_rows(model, batch, optimizer):
    losses = model(**batch).square().mean(1)
    losses.topk(min(64, len(losses))).values.mean().backward()


def in_pairs(model, batch, optimizer):
    first, second = model(**batch).view(-1, 2, 8).unbind(1)
    (first - second).square().mean().backward()


@pytest.mark.parametrize(
    ("model", "step", "cause"),
    [
        (layers, None, None),
        (layers, in_pairs, None),
        (layers, summed, "the mean of its parts' gradients is not the whole batch's"),
        (layers, contrastive, "the mean of its parts' gradients is not the whole batch's"),
        (layers, hardest_rows, "the mean of its parts' gradients is not the whole batch's"),
        (batch_statistics, None, "the mean of its parts' gradients is not the whole batch's"),
        (normalised, None, "each forward pass updates 0.parametrizations.weight.0._u"),
    ],
)
def test_a_model_or_a_step_of_ones_own_is_split_only_if_its_gradients_stay(model, step, cause):
    workload = Workload(model, inputs=rows, step=step, mode="train", batch_size=1024, device="cpu")
    decision = check(workload, memory=check(workload).required_bytes // 2)
    assert decision.verdict == ("too_big" if cause else "healed"), decision.reason
    assert (f"not known to be safe: {cause}" in decision.reason) == bool(cause)


@pytest.mark.parametrize("probe", ["simulate", "real"])
def test_healing_finds_the_smallest_batch_that_a_step_can_take(probe):
    workload = Workload(
        layers, inputs=rows, step=in_pairs, mode="train", batch_size=1024, device="cpu"
    )
    two = check(workload.replace(batch_size=2, grad_accum=512), probe=probe).required_bytes
    decision = check(workload, memory=int(two / 0.9) + 8, probe=probe)
    assert decision.changes == {"batch_size": 2, "grad_accum": 512}, decision.reason
