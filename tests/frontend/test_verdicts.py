"""Each verdict, as a user's suite meets it."""

import re

import pytest

TRAINING = """
import pytest

@pytest.mark.parametrize("batch_size", [16])
@pytest.mark.fits(model={model!r}, mode="train", seq_len=128{more})
def test_train(batch_size, fit):
    net = fit.load(weights="random")
    batch = fit.batch()
    assert batch["input_ids"].shape == (batch_size, 128)
    assert batch_size == fit.batch_size and batch_size * fit.grad_accum == 16
    optimizer = fit.optimizer(net)
    net(**batch).loss.backward()
    optimizer.step()
"""


def test_a_case_that_fits_runs_unchanged(run, tiny):
    done = run(source=TRAINING.format(model=tiny, more=""))
    done.assert_outcomes(passed=1)
    case = done.case
    assert (case["verdict"], case["source"], case["outcome"]) == ("fits", "simulated", "passed")
    assert case["requested"] == case["effective"]
    assert (case["effective"]["precision"], case["effective"]["task"]) == ("fp32", "causal-lm")
    assert 0 < case["peak_allocated_bytes"] <= case["required_bytes"] < case["capacity_bytes"]
    assert case["bindings"] == {"batch_size": "batch_size"}
    assert done.report["schema"] == 1


@pytest.mark.parametrize(("probe", "source"), [("simulate", "simulated"), ("real", "measured")])
def test_safe_healing_trades_batch_for_accumulation(run, tiny, probe, source):
    options = ("-v", "--fitcheck-memory=24MiB", f"--fitcheck-probe={probe}")
    done = run(*options, source=TRAINING.format(model=tiny, more=""))
    done.assert_outcomes(passed=1)
    case = done.case
    assert "test_it.py::test_train[16] HEALED" in done.out
    assert (case["verdict"], case["source"]) == ("healed", source)
    assert (case["effective"]["batch_size"], case["effective"]["grad_accum"]) == (4, 4)
    assert case["required_bytes"] <= 0.9 * case["capacity_bytes"]
    assert [case["attempts"][i]["result"] for i in (0, -1)] == ["oom", "ok"]
    assert re.search(r"precision length batch LoRA checkpoint result \w+ strategy", done.text)


def test_a_skip_gives_need_capacity_and_the_nearest_fit_at_the_tests_line(run, tiny):
    source = TRAINING.format(model=tiny, more=", heal=False")
    done = run("-rs", "--fitcheck-memory=24MiB", source=source)
    done.assert_outcomes(skipped=1)
    assert re.fullmatch(
        r"needs \d+\.\d MiB \(simulated\), the CPU is capped at 24.0 MiB; "
        r'batch_size=4, grad_accum=4 fits with heal=\["batch_size"\]',
        done.case["reason"],
    )
    assert "SKIPPED [1] test_it.py:3: fitcheck: needs" in done.text
    assert len(done.case["attempts"]) == 1


def test_a_tight_fit_runs_and_is_noted(run, tiny):
    need = run(source=TRAINING.format(model=tiny, more=", heal=False")).case["required_bytes"]
    assert "tight" in run(f"--fitcheck-memory={need}").case["reason"]
    assert run(f"--fitcheck-memory={need - 1}").verdicts == ["too_big"]


def test_what_is_never_healed(run, tiny):
    source = f"""
import pytest
pytestmark = pytest.mark.fits(model={tiny!r}, mode="train", batch_size=16, seq_len=128)

def test_without_fit(): pass

@pytest.mark.xfail
def test_xfail(fit): pass

@pytest.mark.fits(mode="inference", batch_size=64)
def test_inference(fit): pass

@pytest.mark.fits(heal=["batch_size"], params={{"batch_size": "rows"}})
@pytest.mark.parametrize("rows", [16], scope="module")
def test_wide(rows, fit): pass
"""
    done = run("--fitcheck-memory=24MiB", source=source)
    assert done.verdicts == ["too_big"] * 4
    endings = ["takes the fit fixture", "never healed", '["batch_size"]', "than the function"]
    for case, ending in zip(done.cases, endings, strict=True):
        assert case["reason"].endswith(ending)


def test_heal_off_overrides_the_marks(run, tiny):
    source = TRAINING.format(model=tiny, more=", heal=True")
    done = run("--fitcheck-memory=24MiB", "--fitcheck-heal=off", source=source)
    assert done.verdicts == ["too_big"]


def test_declared_needs_and_absent_devices(run):
    source = """
import pytest

@pytest.mark.fits(memory="1GiB")
def test_small(): pass

@pytest.mark.fits(memory="20GiB")
def test_large(): pass

@pytest.mark.fits(gpus=2)
def test_two(): pass

@pytest.mark.fits(device="rocm")
def test_amd(): pass
"""
    done = run("--fitcheck-plan", "--fitcheck-target=t4,2xa100-40gb", source=source)
    assert [(case["target"], case["verdict"]) for case in done.cases[2:6]] == [
        ("t4", "too_big"),
        ("2xa100-40gb", "fits"),
        ("t4", "unsupported"),
        ("2xa100-40gb", "fits"),
    ]
    assert done.cases[2]["reason"] == "needs 20.0 GiB (declared), T4 has 14.6 GiB"
    assert done.verdicts[6:] == ["unsupported"] * 2
    assert done.ret == 0


def test_outside_a_plan_a_test_must_fit_here_too(run):
    source = """
import pytest

@pytest.mark.fits(memory="1MiB")
def test_both(): pass

@pytest.mark.fits(device="rocm")
def test_only_there(): raise AssertionError
"""
    done = run("--fitcheck-target=mi300x", source=source)
    done.assert_outcomes(passed=1, skipped=1)
    assert done.verdicts == ["fits", "fits", "unsupported"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("batchsize=2", "unknown field 'batchsize'; did you mean 'batch_size'?"),
        ("precision='bf61'", "did you mean 'bf16'?"),
        ("memory='12GiGs'", "did you mean '12GiB'?"),
        ("batch_size=0", "batch_size must be a whole number of at least 1"),
        ("heal=['batch']", "did you mean 'batch_size'?"),
        ("model=lambda: None", "must be defined at the top level"),
        ("step=lambda model: 0", "function of (model, batch, optimizer), not <lambda>(model)"),
        ("model='./nowhere'", "not a Hub id or a folder"),
        ("model=TINY, lora=True, lora_targets=['c_attn']", "use q_proj, v_proj"),
        ("model=TINY, lora={'rank': 4}", "argument 'rank'; use 'r'"),
        ("model=TINY, precision='nf4', mode='train'", "add lora=True"),
        ("model=TINY, task='masked-lm'", "llama has no task 'masked-lm'"),
        ("params={'mode': 'phase'}", "not parametrized"),
    ],
)
def test_a_mistake_errors_even_under_xfail(run, tiny, fields, message):
    marks = f"@pytest.mark.xfail\n@pytest.mark.fits({fields})"
    source = f"import pytest\nTINY = {tiny!r}\n{marks}\ndef test_it(): pass"
    done = run(source=source)
    done.assert_outcomes(errors=1)
    assert done.case["verdict"] == "invalid"
    assert message in done.case["reason"]
    assert "pytest_fitcheck" not in done.text


def test_an_unknown_case_runs_and_fails_a_plan(run, pytester):
    pytester.makefile(".json", **{"odd/config": '{"model_type": "odd", "auto_map": {}}'})
    done = run(source="import pytest\n@pytest.mark.fits('odd')\ndef test_it(): pass")
    done.assert_outcomes(passed=1)
    assert done.case["verdict"] == "unknown"
    assert "needs remote code" in done.text
    assert run("--fitcheck-plan").ret == 1


def test_a_plan_runs_no_fixture_and_no_body(run, llama_8b):
    source = f"""
import pytest

@pytest.fixture(scope="session", autouse=True)
def trap(): raise AssertionError

def test_unmarked(): raise AssertionError

@pytest.mark.fits(model={llama_8b!r}, mode="train", seq_len=512)
def test_full(): raise AssertionError

@pytest.mark.fits({llama_8b!r}, precision="qlora4bit", gradient_checkpointing=True, seq_len=512)
def test_qlora(): raise AssertionError
"""
    done = run("--fitcheck-plan", "--fitcheck-target=t4,a100-80gb", source=source)
    assert done.ret == 0
    assert done.verdicts == ["too_big", "fits", "fits", "fits"]
    assert [case["effective"]["compute_dtype"] for case in done.cases[2:]] == ["fp16", "bf16"]
    assert "3 planned" in done.text


def test_missing_packages_are_a_verdict(run, tiny, monkeypatch):
    monkeypatch.setattr(
        "pytest_fitcheck._core.hardware.profile.installed_version", lambda name: None
    )
    source = f"""
import pytest

@pytest.mark.fits(model={tiny!r}, precision="int8")
def test_int8(): pass

@pytest.mark.fits(model={tiny!r}, lora=4)
def test_lora(): pass
"""
    done = run(source=source)
    done.assert_outcomes(skipped=2)
    assert "int8 needs bitsandbytes, which is not installed" in done.cases[0]["reason"]
    assert "LoRA needs peft" in done.cases[1]["reason"]


def test_an_overflow_of_code_that_has_fused_kernels_is_no_evidence():
    from transformers import AutoConfig

    from pytest_fitcheck import Workload, check

    config = AutoConfig.for_model(
        "mamba2", hidden_size=768, num_heads=24, n_groups=1, num_hidden_layers=2
    )
    workload = Workload(config, mode="train", batch_size=32, seq_len=2048, heal=False)
    decision = check(workload, target="t4", probe="simulate")
    assert decision.verdict == "unknown"
    assert "may fit with causal_conv1d or mamba_ssm" in decision.reason
    assert check(workload, target="t4", probe="simulate", memory="200MiB").verdict == "too_big"


def test_a_v100_lane_is_told_which_build_it_needs(run, tiny):
    source = f"import pytest\n@pytest.mark.fits({tiny!r})\ndef test_it(): pass"
    done = run("--fitcheck-plan", "--fitcheck-target=v100-16gb,t4", source=source)
    assert ["CUDA 12.6 build" in str(case["notes"]) for case in done.cases] == [True, False]
