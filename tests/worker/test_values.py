"""Code whose course depends on tensor values."""

import pytest
import torch
from architectures import GENERATING, small_config
from support import measure, peak, simulate
from transformers import SwitchTransformersConfig

from pytest_fitcheck import Workload
from pytest_fitcheck._core.units import GIB, MIB


def layer():
    return torch.nn.Linear(8, 8)


def hog(model):
    return model.weight.new_empty(GIB)


def known_branch(model, batch, optimizer):
    positions = torch.arange(5, device="cuda")
    positions[1:3] += torch.tensor([10, 20], device=positions.device)
    assert positions[positions > 3].tolist() == [11, 22, 4]
    if positions.sum().item() != 40:
        hog(model)


def if_positive(model, batch, optimizer):
    if model.weight.sum() > 0:
        hog(model)


def unless_positive(model, batch, optimizer):
    if not model.weight.sum() > 0:
        hog(model)


def selects(model, batch, optimizer):
    scores = model.weight.new_empty(64 * MIB)
    scores[scores > 0]


def logs_then_overflows(model, batch, optimizer):
    loss = model.weight.sum()
    assert torch.isfinite(loss)
    assert loss > 0
    print(f"{loss:.3f}", loss.item(), loss.detach().cpu().numpy())
    hog(model)


def checks_finiteness(model, batch, optimizer):
    hidden = model.weight.new_empty(8 * MIB)
    if torch.isnan(hidden).any() or not torch.isfinite(hidden).all():
        hog(model)


@pytest.mark.parametrize(
    ("step", "outcome", "assumed"),
    [
        (known_branch, "ok", False),
        (checks_finiteness, "ok", False),
        (if_positive, "unknown", True),
        (unless_positive, "unknown", True),
        (selects, "unknown", True),
        (logs_then_overflows, "oom", True),
    ],
)
def test_an_overflow_counts_only_if_no_value_would_avoid_it(step, outcome, assumed):
    result = simulate(Workload(layer, step=step), "t4", GIB)
    assert result.outcome == outcome, result.message
    assert ("assumed at worker/test_values.py:" in " ".join(result.notes)) is assumed


def too_long(workload, device):
    return {"input_ids": torch.ones(1, 2000, dtype=torch.long, device=device)}


def test_a_position_past_the_table_is_caught_in_custom_inputs():
    result = simulate(Workload(small_config("gpt2"), inputs=too_long))
    assert result.outcome == "invalid"
    assert "index 1999 is out of range for 1024 entries" in result.message


def test_routing_to_experts_one_by_one_is_assumed_and_said_so():
    config = SwitchTransformersConfig(
        **GENERATING["t5"],
        num_decoder_layers=2,
        num_experts=2,
        num_sparse_encoder_layers=1,
        num_sparse_decoder_layers=1,
    )
    workload = Workload(config, mode="train", batch_size=2, seq_len=32)
    result = simulate(workload, "cpu")
    assert peak(result) == pytest.approx(peak(measure(workload)), rel=0.1)
    assert "/modeling_switch_transformers.py" in " ".join(result.notes)


def samples(model, batch, optimizer):
    assert model.generate(**batch, max_new_tokens=5, do_sample=True, top_p=0.9).shape == (1, 133)


def test_sampling_runs_to_its_end():
    workload = Workload(small_config("llama", eos_token_id=0), mode="generate", step=samples)
    assert simulate(workload).outcome == "ok"


def until_converged(model, batch, optimizer):
    while model.weight.sum() > 0:
        pass


def to_the_host(model, batch, optimizer):
    model.cpu()


def test_a_loop_on_unknown_values_ends():
    assert simulate(Workload(layer, step=until_converged)).outcome == "ok"


def test_moving_the_model_away_does_not_make_it_fit():
    assert simulate(Workload(layer, step=to_the_host)).outcome == "unknown"


def test_the_usual_device_idiom_follows_the_target(run):
    source = """
import pytest, torch
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

def layer(): return torch.nn.Linear(2, 2)

def step(model, batch, optimizer):
    model.to(DEVICE)
    held = torch.empty(2 << 30, device=DEVICE)
    torch.empty(2 << 30, device="cuda" if torch.cuda.is_available() else "cpu")

@pytest.mark.fits(model=layer, step=step)
def test_it(): pass
"""
    done = run("--fitcheck-plan", "--fitcheck-target=t4,cpu,l4", source=source)
    assert [case["peak_allocated_bytes"] >> 30 for case in done.cases] == [16] * 3
