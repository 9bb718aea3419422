"""Tracing five equal layers for them all gives the whole trace, event for event."""

import pytest
from architectures import small_config
from support import DEVICES

from pytest_fitcheck import Workload
from pytest_fitcheck._worker.simulator import simulated
from pytest_fitcheck._worker.simulator.layers.short_model import LayerTracer


def events(workload):
    trace = simulated._trace(workload, DEVICES["l4"], generous=True).trace
    numbers, described, freed = {}, [], []
    for event in trace.events:
        if event in numbers:
            freed.append(numbers[event])
        else:  # the collector frees a cycle's tensors in any order, which no allocator can tell
            numbers[event] = len(numbers)
            details = event.size, event.kind, event.phase, event.category, event.module
            described.append((sorted(freed), details))
            freed = []
    return trace.last_step, described


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("llama", {"mode": "train", "precision": "bf16-mixed", "grad_accum": 2}),
        ("llama", {"precision": "qlora4bit", "gradient_checkpointing": True}),
        ("llama", {"mode": "generate", "new_tokens": 3}),
        ("llama", {"mode": "train", "optimizer": "adamw_8bit", "attention": "eager"}),
        ("mistral", {"precision": "int8"}),
    ],
)
def test_a_short_model_gives_the_whole_trace(monkeypatch, name, fields):
    layers = {"num_hidden_layers": 11}
    workload, expanded = Workload(small_config(name, **layers), seq_len=16, **fields), []
    expand = LayerTracer.whole_trace
    monkeypatch.setattr(
        LayerTracer, "whole_trace", lambda t: expanded.append(expand(t)) or expanded[-1]
    )
    short = events(workload)
    assert expanded
    monkeypatch.setattr(simulated, "may_shorten", lambda workload: False)
    assert short == events(workload)
