import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_fitcheck import DoesNotFit, Workload, check, find_batch_size


def up_to(limit):
    def step(batch_size):
        if batch_size > limit:
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")

    return step


@given(st.integers(1, 1100), st.integers(1, 1024))
def test_a_callables_limit_is_found(limit, maximum):
    plan = find_batch_size(up_to(limit), maximum=maximum)
    assert plan.batch_size == min(limit, maximum)
    assert max(plan.tried) <= 2 * limit
    assert len(set(plan.tried)) == len(plan.tried)


def test_margin_and_effective_batch():
    assert find_batch_size(up_to(100), margin=0.25).batch_size == 75
    plan = find_batch_size(up_to(20), effective_batch=48)
    assert plan.batch_size == 16
    assert plan.grad_accum == 3
    assert plan.effective_batch == 48


def test_cudnn_giving_up_shrinks_a_batch_unless_it_does_so_at_any_size():
    def step(limit, size):
        if size > limit:
            raise RuntimeError("GET was unable to find an engine to execute this computation")

    assert find_batch_size(lambda size: step(5, size)).batch_size == 5
    with pytest.raises(RuntimeError, match="an engine"):
        find_batch_size(lambda size: step(0, size))


def test_only_memory_shrinks_a_batch():
    with pytest.raises(ZeroDivisionError):
        find_batch_size(lambda size: 1 / (size - 4))
    with pytest.raises(DoesNotFit, match="even a batch of 8"):
        find_batch_size(up_to(7), minimum=8)
    with pytest.raises(ValueError, match="over maximum"):
        find_batch_size(up_to(7), minimum=8, maximum=4)


def test_a_workloads_batch_is_predicted_then_confirmed(tiny):
    workload = Workload(tiny, mode="train", heal=False)
    plan = find_batch_size(workload, memory="100MiB", target="cpu")
    assert plan.tried == (plan.batch_size, plan.batch_size + 1)
    needs = [check(workload.replace(batch_size=n), target="cpu").required_bytes for n in plan.tried]
    assert needs[0] <= 90 * 2**20 < needs[1]
    with pytest.raises(DoesNotFit, match=r"it needs .* \(simulated\)"):
        find_batch_size(workload, memory="1MiB")
    with pytest.raises(ValueError, match="not in the model"):
        find_batch_size(workload.replace(lora=True, lora_targets=["nope"]))


def test_max_on_the_marker(run, pytester, tiny):
    source = f"""
import pytest

@pytest.mark.parametrize("batch_size", ["max"])
@pytest.mark.fits(model={tiny!r}, mode="train")
def test_it(batch_size, fit):
    print("BATCH", batch_size, fit.batch_size)
"""
    done = run("-s", "--fitcheck-memory=100MiB", source=source)
    size = done.case["effective"]["batch_size"]
    assert done.case["verdict"] == "fits"
    assert done.case["requested"]["batch_size"] == "max"
    assert f"BATCH {size} {size}" in done.out
    assert run("--fitcheck-memory=1MiB").verdicts == ["too_big"]
    pytester.runpytest("-s").stdout.re_match_lines([r".*BATCH max \d+"])


def test_a_dataset_sets_the_length(run, pytester, monkeypatch):
    rows = [{"text": " cat" * count} for count in [10] * 99 + [3000]]
    data = pytester.makefile(".jsonl", **{"data/rows": "\n".join(map(json.dumps, rows))})
    pytester.makeini("[pytest]")
    pytester.makepyfile(
        test_it="""
import pytest
pytestmark = pytest.mark.fits(model="distilbert/distilgpt2", dataset="data/rows.jsonl")

@pytest.mark.parametrize("seq_len, expected", [("p95", 10), ("max", 1024)])
def test_it(seq_len, expected, fit):
    assert fit.seq_len == expected
"""
    )
    monkeypatch.chdir(data.parent)
    done = run("../test_it.py")
    done.assert_outcomes(passed=2)
    assert "truncated to the 1024 tokens" in done.text
    pytester.runpytest("../test_it.py").assert_outcomes(passed=2)
    data.write_text('{"text": "fine"}\n{"text": broken}\n')
    done = run("../test_it.py")
    assert done.verdicts == ["invalid"] * 2
    assert "line 2" in done.cases[0]["reason"]
