import json
from types import SimpleNamespace

import pytest
from support import TINY_LLAMA, write_config

from pytest_fitcheck._core.units import MIB
from pytest_fitcheck._engine import meters
from pytest_fitcheck._report.run import Run

SUITE = """
import pytest

def hold(mebibytes):
    import torch
    return torch.ones(mebibytes << 20, dtype=torch.uint8)

@pytest.fixture(scope="module")
def shared(): return hold(50)

def test_plain(shared): hold({size})

@pytest.mark.fits
def test_marked(shared): hold(30)
"""


def peaks(pytester, source="measured"):
    return json.loads((pytester.path / "fitcheck.lock").read_text())[source]


@pytest.mark.parametrize("xdist", [(), ("-n2",)], ids=["serial", "xdist"])
def test_doubling_an_allocation_trips_the_drift_gate(run, pytester, xdist):
    run(*xdist, "--fitcheck-record", source=SUITE.format(size=20), fresh=True)
    recorded = {"cpu": {"test_it.py::test_marked": 30 * MIB, "test_it.py::test_plain": 20 * MIB}}
    assert peaks(pytester) == recorded
    assert run(*xdist, "--fitcheck-fail-on=drift").ret == 0

    done = run(*xdist, "--fitcheck-fail-on=drift", source=SUITE.format(size=40) + "# changed")
    assert done.ret == 1
    assert "failing on drift: test_it.py::test_plain" in done.text
    assert "grew from 20.0 MiB to 40.0 MiB (+100%)" in done.text
    assert peaks(pytester) == recorded


def test_a_recorded_peak_is_a_marked_tests_need_and_a_partial_run_drops_nothing(run, pytester):
    assert "a device has room for" in run("--fitcheck-record", source=SUITE.format(size=20)).text
    done = run("--fitcheck-memory=10MiB")
    done.assert_outcomes(passed=1, skipped=1)
    assert done.case["reason"].startswith("needs 30.0 MiB (recorded)")
    run("--fitcheck-record", "-k", "plain", source=SUITE.format(size=5))
    assert list(peaks(pytester)["cpu"].values()) == [30 * MIB, 5 * MIB]


@pytest.mark.parametrize(("declared", "drifts"), [("4MiB", True), ("24MiB", False), ("1GiB", True)])
def test_a_declared_need_far_from_the_measured_one_is_drift(run, declared, drifts):
    source = f"""
import pytest, torch
@pytest.mark.fits(memory={declared!r})
def test_it(): torch.ones(5 << 20)
"""
    done = run("--fitcheck-fail-on=drift", source=source)
    assert (done.ret, 'write memory="20MiB"' in done.text) == (int(drifts), drifts)


def test_a_plan_records_and_compares_simulated_peaks(run, pytester):
    write_config(pytester.path / "model", TINY_LLAMA)
    source = """
import pytest
@pytest.mark.fits("model", mode="train", batch_size={})
def test_it(): pass
"""
    plan = ("--fitcheck-plan", "--fitcheck-target=t4")
    first = run(*plan, "--fitcheck-record", source=source.format(32))
    assert peaks(pytester, "simulated") == {
        "t4": {"test_it.py::test_it": first.case["peak_allocated_bytes"]}
    }
    assert run(*plan, "--fitcheck-fail-on=drift").ret == 0
    done = run(*plan, "--fitcheck-fail-on=drift", source=source.format(" 40"))
    assert done.ret == 1
    assert "drift: test_it.py::test_it: its simulated t4 peak grew" in done.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 1, "meas', "is damaged"),
        ("", "is damaged"),
        ('{"version": 1, "measured": {"cpu": {"a": "1GiB"}}}', "is damaged"),
        ('{\n<<<<<<< ours\n"version": 1', "merge conflict at line 2"),
        ('{"version": 2}', "from a newer fitcheck"),
    ],
)
def test_a_bad_lock_file_is_refused_and_kept(run, pytester, content, message):
    lock = pytester.path / "fitcheck.lock"
    lock.write_text(content)
    done = run("--fitcheck-record", source="def test_it(): pass")
    assert (done.ret, message in done.text) == (pytest.ExitCode.USAGE_ERROR, True)
    assert lock.read_text() == content


def test_a_lock_file_saved_on_windows_still_opens(run, pytester):
    text = '{"version": 1,\r\n"measured": {"cpu": {"gone.py::test": 7}}}\r\n'
    (pytester.path / "fitcheck.lock").write_bytes(text.encode("utf-8-sig"))
    run("--fitcheck-record", source="def test_it(): pass")
    assert peaks(pytester) == {"cpu": {"gone.py::test": 7, "test_it.py::test_it": 0}}


def test_a_tests_own_reset_of_the_counters_works_and_hides_nothing(monkeypatch):
    state = SimpleNamespace(live=100, peak=900)
    native = SimpleNamespace(reset=lambda index: setattr(state, "peak", state.live))
    cuda = SimpleNamespace(
        is_initialized=lambda: True,
        device_count=lambda: 1,
        memory_allocated=lambda index: state.live,
        memory_reserved=lambda index: 1000,
        max_memory_reserved=lambda index: 1000,
        max_memory_allocated=lambda index: state.peak,
        reset_peak_memory_stats=lambda index: native.reset(index),
    )
    monkeypatch.setattr(meters.private, "peak_resets", lambda kind: [(native, "reset")])
    meter = meters.CounterMeter(cuda, "cuda", context_bytes=5)
    with meter.running():
        meter.restart()
        state.peak = 600
        cuda.reset_peak_memory_stats(0)
        assert cuda.max_memory_allocated(0) == 100
        assert (meter.peak(), meter.resident()) == (500, {0: 1005})


def test_metering_lets_torch_compile_compile(run):
    source = """
import pytest, torch

@pytest.mark.fits(memory="1MiB")
def test_it():
    graphs = []
    backend = lambda graph, inputs: graphs.append(graph) or graph
    compiled = torch.compile(lambda x: x.sin(), backend=backend, fullgraph=True)
    assert compiled(torch.zeros(1)) == 0 and graphs
"""
    run(source=source).assert_outcomes(passed=1)


def test_metering_leaves_tracing_and_function_transforms_alone(run):
    source = """
import torch

def test_it():
    if hasattr(torch.jit, "trace"):
        assert torch.jit.trace(lambda x: x * 0.5 + 1, torch.ones(1))(torch.zeros(1)) == 1
    assert torch.func.jacfwd(lambda x: x * 2)(torch.ones(1)) == 2
    assert torch.export.export(torch.nn.ReLU(), (torch.ones(2),)).module()(torch.ones(2)).sum() == 2
"""
    run("--fitcheck-record", source=source).assert_outcomes(passed=1)


def test_a_tripped_drift_gate_keeps_the_old_figure(run, pytester):
    assert (
        "has no peaks to check" in run("--fitcheck-fail-on=drift", source=SUITE.format(size=5)).text
    )
    run("--fitcheck-record")
    assert run("--fitcheck-record", "--fitcheck-strict", source=SUITE.format(size=20)).ret == 1
    assert peaks(pytester)["cpu"]["test_it.py::test_plain"] == 5 * MIB


def test_a_recorded_peak_steers_an_unmarked_test_to_its_lane(run, pytester):
    lock = {"version": 1, "measured": {"h100": {"test_it.py::test_it": 20_000 * MIB}}}
    (pytester.path / "fitcheck.lock").write_text(json.dumps(lock))
    done = run("--fitcheck-plan", "--fitcheck-target=t4,l4,h100", source="def test_it(): pass")
    assert list(done.report["lanes"]) == ["l4"]


@pytest.mark.parametrize(
    ("context", "room"), [(500 * MIB, "room for 3 xdist workers"), (0, "64 xdist workers or more")]
)
def test_the_advice_on_workers_counts_their_contexts(context, room):
    run = Run(hardware={}, capacity_bytes=2000 * MIB, context_bytes=context, recorded_to="lock")
    run.peaks["measured"]["t4"] = {"test": 480}
    assert list(run.background())[-1].endswith(room)
