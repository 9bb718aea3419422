"""A worker that misbehaves costs one attempt, and none outlives pytest."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import posix, virtual_gpu


@posix
def test_a_crash_or_a_hang_costs_one_attempt(run):
    source = """
import ctypes, os, sys, time
import pytest

def segfault(): ctypes.string_at(0)
def hang(): time.sleep(600)

def noisy():
    import torch
    print("GARBLE"); os.write(1, b"fitcheck:GARBLE\\n"); os.write(2, b"GARBLE"); sys.stdin.read()
    return torch.nn.Linear(2, 2)

def step(model, batch, optimizer): pass

@pytest.mark.parametrize("model", [segfault, hang, noisy])
@pytest.mark.fits(step=step)
def test_it(model): pass
"""
    done = run("-s", "--fitcheck-timeout=2", source=source, fresh=True)
    done.assert_outcomes(passed=3)
    assert done.verdicts == ["unknown", "unknown", "fits"]
    assert "crashed (SIGSEGV)" in done.cases[0]["reason"]
    assert "timed out after 2 s" in done.cases[1]["reason"]
    assert "GARBLE" not in done.text


@posix
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_no_process_outlives_pytest(pytester, name):
    pytester.makepyfile("""
import pathlib, re, subprocess, sys
import pytest

def stuck():
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    pathlib.Path("started").touch()
    re.match("(a*)*b", "a" * 100)  # holds the GIL

@pytest.mark.fits(model=stuck)
def test_it(): pass
""")
    process = subprocess.Popen(
        [sys.executable, "-m", "pytest", "--fitcheck"],
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    while not (pytester.path / "started").exists():
        assert process.poll() is None
        time.sleep(0.05)
    children = psutil.Process(process.pid).children(recursive=True)
    assert len(children) >= 2
    process.send_signal(getattr(signal, name))
    process.wait(60)
    _, alive = psutil.wait_procs(children, timeout=5)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []


@virtual_gpu
def test_an_interruption_ends_the_workers_of_all_targets(pytester, llama_8b):
    mark = f"{llama_8b!r}, mode='generate', precision='nf4', seq_len=8, new_tokens=5000"
    pytester.makepyfile(f"import pytest\n@pytest.mark.fits({mark})\ndef test_it(): pass")
    options = ["--fitcheck-plan", "--fitcheck-target=t4,l4,a100-80gb", "--fitcheck-probe=virtual"]
    process = subprocess.Popen(
        [sys.executable, "-m", "pytest", *options],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    with process:
        assert any(b"s so far" in line for line in process.stdout)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == pytest.ExitCode.INTERRUPTED
    assert children
    assert not any(child.is_running() for child in children)


def test_targets_side_by_side_get_the_cases_that_they_get_one_by_one(run, llama_8b, monkeypatch):
    mark = f"{llama_8b!r}, lora=8, precision='fp16', batch_size=2, seq_len=1024"
    source = f"import pytest\n@pytest.mark.fits({mark})\ndef test_it(fit): pass"
    targets = ["t4", "l4", "a100-40gb", "a100-80gb"]
    options = ["--fitcheck-plan", f"--fitcheck-target={','.join(targets)}", "-pno:cacheprovider"]
    found = []
    for cores in (1, 4):
        monkeypatch.setattr("pytest_fitcheck._core.hardware.host.cpu_cores", lambda n=cores: n)
        found.append(run(*options, "--fitcheck-probe=simulate", source=source).cases)
    assert [case["target"] for case in found[1]] == targets
    assert [case["verdict"] for case in found[1]] == ["too_big", "healed", "fits", "fits"]
    assert found[0] == found[1]


def test_a_slow_dry_run_shows_progress(run, monkeypatch, tiny):
    monkeypatch.setattr("pytest_fitcheck._frontend.plugin.progress._FIRST_LOG_SECONDS", 0)
    monkeypatch.setattr("pytest_fitcheck._control.launch.process._POLL_SECONDS", 0.001)
    done = run(source=f"import pytest\n@pytest.mark.fits({tiny!r})\ndef test_it(): pass")
    assert f"fitcheck: dry run of {tiny} on cpu (simulated), 0 s so far" in done.text


def test_a_workload_that_compiles_gets_a_worker_that_has_simulated_no_other(run):
    source = """
import os, pytest, torch

def layer():
    with open("pids", "a") as file:
        print(os.getpid(), file=file)
    return torch.nn.Linear(2, 2)

def step(model, batch, optimizer): pass

@pytest.mark.parametrize("batch_size, compiles", [(1, False), (2, True), (3, True), (4, False)])
@pytest.mark.fits(layer, step=step, params={"compile": "compiles"})
def test_it(batch_size, compiles): pass
"""
    assert run(source=source).verdicts == ["fits"] * 4
    first, *later = Path("pids").read_text().split()
    assert (len(later), len(set(later)), first in later) == (3, 1, False)


def test_the_ram_guard_counts_the_workers_children(run, monkeypatch):
    monkeypatch.setattr(
        "pytest_fitcheck._core.hardware.host.ram", lambda *args: (8 << 30, 512 << 20)
    )
    source = """
import pytest, subprocess, sys

def greedy():
    subprocess.run([sys.executable, "-c", "import time; held = b'x' * (400 << 20); time.sleep(20)"])

@pytest.mark.fits(model=greedy)
def test_it(): pass
"""
    assert (
        "stopped before it used up the 256.0 MiB of free RAM" in run(source=source).case["reason"]
    )


def test_the_log_follows_a_dry_run(pytester, tiny):
    pytester.makepyfile(f"import pytest\n@pytest.mark.fits({tiny!r})\ndef test_it(): pass")
    logs = []
    for _ in range(2):
        pytester.runpytest_subprocess("--fitcheck", "--log-file=log", "--log-file-level=DEBUG")
        logs.append((pytester.path / "log").read_text())
    for words in ("cache miss", "started", "is asked: Request"):
        assert words in logs[0]
        assert words not in logs[1]
    assert all(f'attempt on cpu with model="{tiny}": ok, needs' in log for log in logs)
