import pytest
import torch
from support import measure
from torch import nn

from pytest_fitcheck import Workload

OVERFLOWS = """
import pytest, torch

def build():
    layers = [torch.nn.Linear(64, 64, bias=False) for _ in range(3)]
    for layer, value in zip(layers, (100.0, 100.0, 1e-4)):
        torch.nn.init.constant_(layer.weight, value)
    return torch.nn.Sequential(*layers)

def inputs(workload, device):
    dtype = {"fp16": torch.half, "bf16": torch.bfloat16, "fp32": torch.float}[workload.precision]
    return {"input": torch.ones(1, 64, dtype=dtype, device=device)}

@pytest.mark.parametrize("heal", ["safe", True])
@pytest.mark.fits(model=build, inputs=inputs, precision="fp16", params={"heal": "heal"})
def test_it(heal, fit):
    assert fit.load()(**fit.batch()).isfinite().all()
"""


def test_an_overflow_is_named_and_healed_but_never_skipped(run):
    done = run("--fitcheck-probe=real", "--fitcheck-fail-on=nonfinite", source=OVERFLOWS)
    done.assert_outcomes(failed=1, passed=1)
    finding = "non-finite values first came from 1 in forward, from inputs up to 6400"
    assert done.verdicts == ["fits", "healed"]
    assert [case["nonfinite"] for case in done.cases] == [finding, None]
    assert done.cases[1]["reason"] == f'{finding}; runs with precision="bf16"'
    assert finding in done.out.partition("= fitcheck =")[0]
    assert done.report["failures"] == ["failing on nonfinite: test_it.py::test_it[safe]"]


class Root(nn.Module):
    def forward(self, source):
        return (source * 0).sqrt()


class Masked(nn.Module):
    def forward(self, source):
        return source.masked_fill(torch.eye(4, dtype=torch.bool), float("-inf"))


def bad_gradient():
    return nn.Sequential(nn.Linear(4, 4), Root(), nn.Linear(4, 4))


def masked_scores():
    return nn.Sequential(nn.Linear(4, 4), Masked())


def plain():
    return nn.Linear(4, 4)


def rows(workload, device):
    return {"input": torch.ones(4, 4)}


def scaled_step(model, batch, optimizer):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**100)
    with torch.autocast("cpu", dtype=torch.float16):
        loss = model(**batch).float().sum()
    scaler.scale(loss).backward()
    scaler.step(optimizer)


def test_a_bad_gradient_is_placed_in_backward():
    assert (
        "from 1 in backward" in measure(Workload(bad_gradient, inputs=rows, mode="train")).nonfinite
    )


def test_masks_and_scalers_are_no_faults():
    assert measure(Workload(masked_scores, inputs=rows)).nonfinite is None
    result = measure(Workload(plain, inputs=rows, step=scaled_step, mode="train"))
    assert result.nonfinite is None
    assert result.memory.breakdown["optimizer_state"] > 0


def test_adamw_on_fp16_weights_is_caught_and_random_weights_are_named(tiny):
    finding = measure(Workload(tiny, mode="train", precision="fp16", seq_len=8)).nonfinite
    assert finding == "the optimizer's step made values that are not finite (random weights)"


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "model", ["distilbert/distilgpt2", "google-t5/t5-small", "google-bert/bert-base-uncased"]
)
def test_pretrained_models_raise_no_false_alarm(model, precision):
    fields = {"precision": precision, "mode": "train", "optimizer": "sgd", "seq_len": 8}
    result = measure(Workload(model, probe_weights="pretrained", **fields))
    assert result.outcome == "ok"
    assert result.nonfinite is None
    assert result.notes == ()


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, source):
        return self.function(source)


def harmless_then_harmful():
    sigmoid, logarithm = Apply(lambda x: 1 / (1 + (x * 1000).exp())), Apply(torch.log)
    return nn.Sequential(sigmoid, logarithm, nn.Linear(4, 4))


def not_numbers(workload, device):
    return {"input": torch.full((4, 4), float("nan"))}


def test_the_blame_goes_to_the_module_that_lets_a_value_out():
    assert "from 1 in forward" in measure(Workload(harmless_then_harmful, inputs=rows)).nonfinite
    assert "look at its inputs" in measure(Workload(plain, inputs=not_numbers)).nonfinite


def test_the_blame_goes_to_the_step_outside_any_module():
    def step(model, batch, optimizer):
        (model(**batch).abs().sum() / 0).backward()

    finding = measure(Workload(plain, inputs=rows, step=step, mode="train")).nonfinite
    assert "from the step's own code in forward" in finding
