import inspect

import pytest
import torch
from architectures import small_config
from support import measure, peak, simulate
from torch import nn

from pytest_fitcheck import Workload, check, load


class Branches(nn.Linear):
    def forward(self, source):
        hidden = super().forward(source)
        if hidden.sum() > 0:
            hidden = hidden * 2
        return hidden


class Specialises(nn.Linear):
    def forward(self, source):
        hidden = super().forward(source)
        if source.shape[1] > 16:
            hidden = hidden * 2
        return hidden


class Terms(nn.Linear):
    def forward(self, source, more):
        hidden = super().forward(source + more["bias"][0])
        return {"loss": {"fit": hidden.mean() * 0 + 1, "size": hidden.square().mean() * 0 + 2}}


def branches():
    return Branches(8, 8)


def specialises():
    return Specialises(8, 8)


def terms():
    return Terms(8, 8)


def plain():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh())


def precompiled():
    return torch.compile(plain())


def tokens(workload, device):
    return [torch.ones(workload.batch_size, workload.seq_len, 8, device=device)]


def packed(workload, device):
    return [torch.ones(1, 12, 8, device=device)]


def nested(workload, device):
    return {"source": torch.ones(2, 8), "more": {"bias": [torch.ones(8)]}}


def place_of(cls):
    return f"test_compile.py:{inspect.getsourcelines(cls)[1] + 3}"


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("llama", {"compile": "dynamic"}),
        ("gpt2", {"compile": "fullgraph", "precision": "bf16-mixed"}),
    ],
)
def test_language_models_capture_whole(name, fields):
    workload = Workload(small_config(name), mode="train", batch_size=16, **fields)
    compiled, eager = simulate(workload), simulate(workload.replace(compile=False))
    assert peak(compiled) == pytest.approx(peak(eager), rel=0.3)
    assert compiled.notes == ("compiled memory is that of the captured graphs, before fusion",)


@pytest.mark.parametrize(
    "fields", [{}, {"mode": "train", "parallel": "fsdp", "gpus": 2}], ids=["kv-cache", "fsdp"]
)
def test_one_graph_serves_every_length(fields):
    result = simulate(Workload(small_config("llama"), compile="dynamic", **fields))
    assert result.outcome == "ok", result.message
    assert "the step ran no compiled code" not in result.notes


def test_a_break_is_noted_or_invalid_but_never_a_skip():
    workload = Workload(branches, inputs=tokens, compile=True)
    noted = simulate(workload)
    assert noted.outcome == "ok"
    assert f"graph break at {place_of(Branches)}: Data-dependent" in " ".join(noted.notes)
    whole = workload.replace(compile="fullgraph")
    refused = check(whole.replace(heal=True), target="t4")
    assert refused.verdict == "invalid"
    assert place_of(Branches) in refused.reason
    assert check(whole.replace(heal=["compile"]), target="t4").changes == {"compile": False}


@pytest.mark.parametrize(("model", "one_graph"), [(plain, True), (specialises, False)])
def test_dynamic_agrees_with_torch_compile_at_three_lengths(model, one_graph):
    workload = Workload(model, inputs=tokens, compile="dynamic", seq_len=64, device="cpu")
    result = simulate(workload)
    assert result.outcome == ("ok" if one_graph else "invalid")
    assert one_graph or f"{place_of(Specialises)} assumes length > 16" in result.message

    graphs, net = [], load(workload)
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=lambda graph, _: graphs.append(graph) or graph):
        for length in (64, 17, 2):
            net(torch.ones(1, length, 8))
    assert (len(graphs) == 1) is one_graph


def test_a_packed_row_is_judged_up_to_the_token_budget():
    workload = Workload(specialises, inputs=packed, compile="dynamic", seq_len=12)
    assert simulate(workload).outcome == "ok"
    assert "lengths 2 to 24" in simulate(workload.replace(batch_size=2)).message


def test_a_compiled_model_is_not_compiled_again():
    workload = Workload(precompiled, inputs=tokens, compile=True, device="cpu")
    assert type(load(workload)._orig_mod) is nn.Sequential
    result = simulate(workload)
    assert result.outcome == "ok", result.message
    assert "the step ran no compiled code" not in result.notes


@pytest.mark.slow
def test_a_real_run_compiles_and_reports_each_term_of_the_loss():
    result = measure(Workload(terms, inputs=nested, mode="train", compile="fullgraph"))
    assert result.outcome == "ok", result.message
    assert result.notes == ("loss terms: fit=1, size=2",)


def test_a_machine_with_no_compiler_is_unsupported(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", (None, "no-such-compiler"))
    result = measure(Workload(plain, inputs=tokens, compile=True))
    assert result.outcome == "unsupported", result.message
    assert result.fix == {"compile": False}
