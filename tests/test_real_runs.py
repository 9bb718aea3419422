"""Real dry runs: the cap on a CPU, and the accelerator's path with its counters faked."""

import dataclasses

import numpy
import pytest
import torch
from support import DEVICES, measure, simulate

from pytest_fitcheck import Workload
from pytest_fitcheck._core.units import GIB, MIB
from pytest_fitcheck._engine import real
from pytest_fitcheck._engine.counters import Counters
from pytest_fitcheck._engine.numerics import Sentry


def small():
    return torch.nn.Linear(4, 4)


def terabyte(model, batch, optimizer):
    torch.ones(1 << 40, dtype=torch.uint8, device=model.weight.device)


def test_the_cap_stops_an_allocation_before_it_is_made():
    result = measure(Workload(small, step=terabyte), capacity=MIB)
    assert (result.outcome, result.source, result.memory.at_least) == ("oom", "measured", True)


def test_ram_that_others_hold_is_no_evidence(llama_8b):
    result = measure(Workload(llama_8b), capacity=100 * GIB, free_ram=GIB)
    assert (result.outcome, result.transient) == ("unknown", True)


def typo(model, batch, optimizer):
    model.wieght  # noqa: B018


def missing_import(model, batch, optimizer):
    import not_a_package_at_all  # noqa: F401


def from_numpy(workload, device):
    return {"input": torch.from_numpy(numpy.zeros((MIB, 4), "float32"))}


def test_tensors_from_numpy_count():
    assert measure(Workload(small, inputs=from_numpy)).memory.peak_allocated_bytes > 32 * MIB


def test_inputs_of_the_wrong_dtype_do_not_fit():
    result = simulate(Workload(small, inputs=from_numpy, precision="fp16"))
    assert result.outcome == "unknown"
    assert "torch.float16 and torch.float32" in result.message


@pytest.mark.parametrize("run", [measure, simulate])
@pytest.mark.parametrize("step", [typo, missing_import])
def test_a_bug_in_a_step_is_never_a_skip(run, step):
    assert run(Workload(small, step=step)).outcome == "invalid"


class Backend:
    """torch.cuda for a 16 GiB card."""

    def __init__(self, free=15 * GIB):
        self.free = free
        self.peaks = [(900, 1000), (500, 1000)]

    def set_per_process_memory_fraction(self, fraction):
        self.fraction = fraction

    def memory_stats(self):
        allocated, reserved = self.peaks.pop(0)
        names = ("allocated", "reserved", "inactive_split")
        values = zip(names, (allocated, reserved, 20), strict=True)
        return {f"{name}_bytes.all.peak": size * MIB for name, size in values}

    def mem_get_info(self):
        return self.free, 16 * GIB

    def __getattr__(self, name):
        return lambda *args: 0


CARD = dataclasses.replace(DEVICES["cpu"], total_bytes=16 * GIB, context_bytes=GIB)


def test_an_accelerator_reports_its_own_counters(tiny):
    backend = Backend()
    result = real._counted(
        Workload(tiny, mode="train"), Counters(backend, CARD, 5 * GIB), 0, Sentry()
    )
    memory = result.memory
    assert backend.fraction == 0.25
    assert (memory.peak_allocated_bytes, memory.peak_reserved_bytes) == (500 * MIB, 1000 * MIB)
    assert memory.required_bytes == 920 * MIB + GIB
    assert sum(memory.breakdown.values()) == 1000 * MIB + GIB


def out_of_memory(model, batch, optimizer):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    ("capacity", "free", "others", "outcome"),
    [
        (16, 15, 0, "oom"),
        (16, 14.5, GIB // 2, "unknown"),
        (16, 5, None, "unknown"),
        (4, 5, 10 * GIB, "oom"),
    ],
)
def test_running_out_on_a_shared_card_is_no_evidence(capacity, free, others, outcome):
    counters = Counters(Backend(int(free * GIB)), CARD, capacity * GIB)
    assert (
        real._counted(Workload(small, step=out_of_memory), counters, others, Sentry()).outcome
        == outcome
    )
