"""Real dry runs on a CPU. Those on a card are in gpu/."""

import numpy
import pytest
import torch
from support import measure, simulate

from pytest_fitcheck import Workload
from pytest_fitcheck._core.units import GIB, MIB


def small():
    return torch.nn.Linear(4, 4)


def terabyte(model, batch, optimizer):
    torch.ones(1 << 40, dtype=torch.uint8, device=model.weight.device)


def test_the_cap_stops_an_allocation_before_it_is_made():
    result = measure(Workload(small, step=terabyte), capacity=MIB)
    assert result.outcome == "oom"
    assert result.source == "measured"
    assert result.memory.at_least


def test_ram_that_others_hold_is_no_evidence(llama_8b):
    result = measure(Workload(llama_8b), capacity=100 * GIB, free_ram=GIB)
    assert result.outcome == "unknown"
    assert result.transient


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


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR",
        "NCCL error in: NCCLUtils.hpp:275, unhandled system error",
        "cuFFT error: CUFFT_INTERNAL_ERROR",
        "GET was unable to find an engine to execute this computation",
    ],
)
def test_a_fault_of_the_cards_libraries_is_no_mistake_and_is_not_kept(message):
    def step(model, batch, optimizer):
        raise RuntimeError(message)

    result = measure(Workload(small, step=step))
    assert result.outcome == "unknown"
    assert result.transient
