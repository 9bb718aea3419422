"""Ascend devices, played by the stand-in for torch_npu beside this file."""

import os
from pathlib import Path

import pytest
from support import older

from pytest_fitcheck import classify_error

SOURCE = """
import pytest, torch

def layers(): return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
def rows(workload, device): return {"input": torch.ones(workload.batch_size, 64, device=device)}
fits = pytest.mark.fits(layers, inputs=rows, device="npu", mode="train", heal=False)

@fits
def test_small(fit, fit_hardware):
    assert (fit.device.type, fit_hardware.name) == ("npu", "Ascend910A")
    fit.load()(**fit.batch()).sum().backward()

@fits(batch_size=2**20)
def test_large(): pass

@fits(precision="bf16")
def test_bf16(): pass

@fits(device="cuda")
def test_cuda(): pass
"""


@pytest.mark.skipif(older("torch", "2.10"), reason="a backend in Python needs torch 2.10")
def test_an_npu_is_profiled_and_dry_run_for_real(run, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("stand_in")), os.pathsep)
    done = run("--fitcheck-require=npu", "--fitcheck-probe=real", source=SOURCE, fresh=True)
    assert done.verdicts == ["fits", "too_big", "unsupported", "unsupported"], done.out
    done.assert_outcomes(passed=1, skipped=3)
    assert (done.report["hardware"]["kind"], done.cases[0]["engine"]) == ("npu", "device")
    assert done.cases[0]["peak_allocated_bytes"] > 4 * 2 * 64 * 64 * 4


def test_a_package_that_cannot_load_is_named(run, pytester):
    pytester.makepyfile(torch_npu='raise ImportError("libhccl.so: cannot open shared object")')
    done = run("--fitcheck-require=npu", source="def test_it(): pass", fresh=True)
    assert "present but unusable (torch_npu: ImportError: libhccl.so" in done.text


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("NPU out of memory. Tried to allocate 2.00 GiB (NPU 0; 60.97 GiB total capacity", "oom"),
        ("NPU error, error code is 207001 [Error]: Failed to apply for memory.", "oom"),
        ("error code is 507015 [Error]: The aicore execution is abnormal.", "device_assert"),
        ("error code is 507035 [Error]: The vector core execution is abnormal.", "device_assert"),
        ("HBM MULTI BIT ECC ERROR. time is 1", "device_assert"),
        ("No NPUs are available", "no_device"),
        ("error code is 107001 [Error]: Invalid device ID.", "no_device"),
    ],
)
def test_errors_have_their_kinds(message, kind):
    assert classify_error(RuntimeError(message)) == kind
