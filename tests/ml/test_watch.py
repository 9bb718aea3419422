import copy
import pickle
import re
import sys

import pytest
import torch
from architectures import small_config
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

from pytest_fitcheck import Workload, load


@pytest.fixture
def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 1))


def train(net, steps):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        net(torch.ones(2, 8)).square().mean().backward()
        optimizer.step()


def test_figures_equal_torchs_own_despite_an_in_place_activation(fit_watch, net):
    source = torch.randn(5, 8)
    hidden = net[0](source)
    output = net[2](hidden.relu()).sum()
    (gradient,) = torch.autograd.grad(output, hidden)

    stats, copies = fit_watch.stats(net, "0"), fit_watch.record(net, "0")
    arrived, flow = fit_watch.record(net, "0", on="backward"), fit_watch.gradients(net)
    files = fit_watch.snapshot(net, "0")
    net(source).sum().backward()

    (found,) = stats.records
    expected = [getattr(hidden, name)().item() for name in ("min", "max", "mean", "std")]
    assert [found.min, found.max, found.mean, found.std] == expected
    assert found.shape == (5, 8)
    assert found.dtype == "float32"
    assert found.nan_count == 0
    assert torch.equal(copies["0"][0].tensor, hidden)
    assert torch.equal(arrived["0"][0].tensor, gradient)
    assert torch.equal(load_file(files.records[0].path)["output.0"], hidden)
    norm = torch.cat([p.grad.flatten() for p in net[0].parameters()]).norm().item()
    assert flow["0"][0].norm == pytest.approx(norm)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"gradient_checkpointing": True},
        {"precision": "qlora4bit", "gradient_checkpointing": True},
    ],
    ids=str,
)
def test_hooks_change_no_bit_and_count_once(fit_watch, fields):
    config = small_config("gpt2")

    def step(watched):
        torch.manual_seed(0)
        model = load(Workload(config, mode="train", device="cpu", **fields))
        if watched:
            fit_watch.assert_finite(model)
            fit_watch.gradients(model)
            fit_watch.stats(model, nn.Module, on=("forward", "backward"))
            watched += [
                fit_watch.stats(model, r"h\.0\.(attn|mlp)", on=on) for on in ("forward", "backward")
            ]
        ids = torch.arange(4, 20)[None]
        output = model(ids, labels=ids, use_cache=False)
        output.loss.backward()
        return [output.logits, *(p.grad for p in model.parameters() if p.requires_grad)]

    hooks = [None]
    for plain, watched in zip(step([]), step(hooks), strict=True):
        assert torch.equal(plain, watched)
    assert [hook.runs for hook in hooks[1:]] == [2, 2]


def test_a_reentrant_checkpoint_counts_once(fit_watch, net):
    hooks = [fit_watch.stats(net, "0", on=on) for on in ("forward", "backward", "gradients")]
    checkpoint(net, torch.ones(2, 8, requires_grad=True), use_reentrant=True).sum().backward()
    assert [hook.runs for hook in hooks] == [1, 1, 1]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"every": 2}, [0, 2, 4]),
        ({"once": True}, [0]),
        ({"steps": range(2, 4)}, [2, 3]),
        ({"every": 2, "at_most": 2}, [0, 2]),
        ({"when": lambda event: event.step == 3}, [3]),
        ({"when": "memory > 1MiB", "once": True}, [0]),
        ({"when": "memory > 9TiB"}, []),
    ],
)
def test_when(fit_watch, net, options, steps):
    hook = fit_watch.stats(net, nn.Linear, **options)
    train(net, 5)
    assert [record.step for record in hook["0"]] == [record.step for record in hook["2"]] == steps


def test_thresholds_use_real_values(fit_watch, net):
    hooks = [
        fit_watch.alert(net, when=f"{name} {sign} 0")
        for name in ("loss", "grad_norm")
        for sign in "><"
    ]
    fit_watch.step = 7
    loss = net(torch.ones(2, 8)).square().mean()
    loss.backward()
    assert [hook.runs for hook in hooks] == [1, 0, 1, 0]
    assert fit_watch.alerts[0].message == f"loss is {loss.item():.6g} (loss > 0)"
    assert fit_watch.alerts[0].step == 7


def test_vanishing_and_exploding_layers_are_flagged(fit_watch, net):
    flow = fit_watch.gradients(net)
    nn.init.zeros_(net[2].weight)
    (net(torch.ones(2, 8)).sum() * 1e6).backward()
    assert {record.layer: record.flag for record in flow.records} == {
        "0": "vanishing",
        "2": "exploding",
    }


def test_a_scalers_overflow_is_no_alarm(fit_watch, net):
    fit_watch.assert_finite(net)
    torch.amp.GradScaler("cpu", init_scale=1e38).scale(net(torch.ones(2, 8)).sum() * 100).backward()
    assert not net[2].bias.grad.isfinite().all()
    assert fit_watch.alerts == []


def test_control_and_the_memory_bound(fit_watch, net):
    bounded, hook = (
        fit_watch.record(net, "0", max_bytes="150B"),
        fit_watch.stats(net, re.compile("2")),
    )
    for action in (fit_watch.disable, fit_watch.enable, hook.disable, hook.enable, hook.remove):
        action()
        train(net, 1)
    assert [record.step for record in hook.records] == [1, 3]
    assert hook.last_step == 3
    assert hook.total_seconds == 2 * hook.mean_seconds > 0
    assert len(bounded.records) == 2
    assert fit_watch.alerts[0].message == "record #1 stopped at 150 B"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": "q_prj"}, "no layer matches 'q_prj'; near: q_proj"),
        ({"layers": nn.Conv2d}, "near: ModuleDict, Linear"),
        ({"layers": "("}, "no pattern"),
        ({"when": "los > 1"}, "did you mean 'loss'"),
        ({"evry": 2}, "did you mean 'every'"),
        ({"on": "backwards"}, "did you mean 'backward'"),
        ({"every": 0}, "at least 1"),
    ],
)
def test_mistakes(fit_watch, options, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        fit_watch.stats(nn.ModuleDict({"q_proj": nn.Linear(1, 1)}), **options)


SUITE = """
import gc, weakref, torch
net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
backward, seen = torch.autograd.backward, []

def test_critical(fit_watch):
    fit_watch.assert_finite(net)
    net(torch.tensor([1.0, float("nan")]))

def test_callback(fit_watch):
    fit_watch.call(net, callback=lambda event: 1 / 0)
    net(torch.ones(2))

def test_own_failure(fit_watch):
    fit_watch.pause(net)
    fit_watch.gradients(net)
    fit_watch.stats(net)
    copies = fit_watch.record(net)
    net(torch.ones(2)).sum().backward()
    seen.append(weakref.ref(copies.records[0].tensor))
    raise KeyError

def test_nothing_is_left():
    assert seen[0]() is None
    assert torch.autograd.backward is backward
    assert not any(module._forward_hooks for module in net.modules())
    assert not any(p._post_accumulate_grad_hooks for p in net.parameters())
"""


def test_findings_reach_the_terminal_without_the_flag(pytester):
    pytester.makepyfile(SUITE)
    result = pytester.runpytest()
    result.assert_outcomes(failed=3, passed=1)
    result.stdout.fnmatch_lines(
        [
            "fit_watch: critical at step 0 in 0: non-finite output, from inputs that were not*",
            "ZeroDivisionError: *",
            "*- fit_watch -*",
            "layer=0 step=0 shape=2 dtype=float32 min=*",
            "*= fitcheck: layer hooks =*",
            "  info at step 0 in (model): did not pause*",
            "  call #1: 1 run in 1 check, last at step 0, *",
        ]
    )


def test_findings_cross_xdist_into_json_and_html(run, pytester):
    done = run("-n1", "--fitcheck-report=r.html", source=SUITE)
    done.assert_outcomes(failed=3, passed=1)
    assert "critical at step 0 in 0" in done.out.partition("layer hooks")[2]
    watched = done.report["watch"]["test_it.py::test_own_failure"]
    assert [flow["layer"] for flow in watched["gradients"]] == ["0", "1"]
    assert "Latest gradient norm by layer" in (pytester.path / "r.html").read_text()


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_pause_on_a_terminal(pytester):
    pytester.makepyfile("""
import torch
def test_it(fit_watch):
    net = torch.nn.Identity()
    fit_watch.pause(net)
    net(torch.tensor(21))
""")
    child = pytester.spawn_pytest("", expect_timeout=90)
    child.expect("Pdb")
    child.sendline("p int(event.tensors[0]) * 2")
    child.expect("42")
    child.sendline("c")
    assert b"1 passed" in child.read()


def test_copies_and_pickles_are_not_watched(fit_watch, net):
    hook = fit_watch.assert_finite(net)
    for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        twin(torch.full((1, 8), float("nan")))
    assert hook.checks == 0
    assert fit_watch.alerts == []
    with pytest.raises(ValueError, match="unknown layer"):
        hook["typo"]
