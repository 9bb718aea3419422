"""Files that earlier releases wrote still open whole. Each folder of stored/ is one release's.

They came from a plan of ``suite.txt`` for a T4 and an L4, and a recorded run of its last test.
"""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from support import TINY_LLAMA, write_config

PLAN = ("--fitcheck-plan", "--fitcheck-target=t4,l4", "--fitcheck-probe=simulate")


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda p: p.name)
def stored(request, pytester):
    shutil.copytree(request.param, pytester.path, dirs_exist_ok=True)
    (pytester.path / "suite.txt").rename("test_it.py")
    write_config(pytester.path / "model", TINY_LLAMA)
    return request.param


def test_a_lock_file_gives_its_peaks_and_loses_none(run, stored, pytester):
    before = json.loads((stored / "fitcheck.lock").read_text())
    case = run("-k", "recorded", *PLAN).cases[0]
    assert case["required_source"] == "recorded"
    assert case["required_bytes"] == before["measured"]["cpu"]["test_it.py::test_recorded"]

    run("-k", "healed", "--fitcheck-record", *PLAN, "--fitcheck-target=a10")
    after = json.loads((pytester.path / "fitcheck.lock").read_text())
    assert list(after["simulated"].pop("a10")) == ["test_it.py::test_healed"]
    assert after == {**before, "version": 2, "simulated": {}, "unsorted": before["simulated"]}


def test_a_simulated_peak_of_version_1_counts_until_it_is_recorded_again(run, stored, pytester):
    lock = json.loads((stored / "fitcheck.lock").read_text())
    lock["simulated"]["t4"]["test_it.py::test_healed"] //= 100
    (pytester.path / "fitcheck.lock").write_text(json.dumps(lock))
    plan = ("-k", "healed", *PLAN, "--fitcheck-target=t4,2xt4")
    assert len(run(*plan, "--fitcheck-record").report["drift"]["test_it.py::test_healed"]) == 2
    assert run(*plan).report["drift"] == {}
    assert list(json.loads((pytester.path / "fitcheck.lock").read_text())["simulated"]) == [
        "2xt4",
        "t4",
    ]


@pytest.mark.parametrize("lane", ["t4", "l4"])
def test_a_plan_selects_its_lanes(run, stored, lane):
    done = run("--collect-only", "-q", f"--fitcheck-lane={lane}", "--fitcheck-lanes=plan.json")
    selected = [line for line in done.out.splitlines() if line.startswith("test_it.py::")]
    assert sorted(selected) == json.loads((stored / "plan.json").read_text())["lanes"][lane]


def test_a_report_keeps_every_key_of_a_plan(run, stored):
    before, now = json.loads((stored / "plan.json").read_text()), run(*PLAN).report
    assert now["schema"] == before["schema"]
    assert set(now) >= set(before)
    assert set(now["hardware"]) >= set(before["hardware"])
    for new, old in zip(now["cases"], before["cases"], strict=True):
        if old["source"] == "declared":  # a simulated figure may have been corrected since
            assert new["verdict"] == old["verdict"]
        assert set(new) >= set(old)
        assert set(new["attempts"][0]) >= set(old["attempts"][0])
        assert set(new["effective"]) >= set(old["effective"])


def test_a_patch_pasted_into_its_mark_fits(run, stored, pytester):
    patch = yaml.safe_load((stored / "patch.yaml").read_text())["patches"][0]
    source = (stored / "suite.txt").read_text()
    pasted = f"@pytest.mark.fits(**{patch['fits']})\ndef test_healed"
    done = run("-k", "healed", *PLAN, source=source.replace("def test_healed", pasted))
    assert done.verdicts == ["fits", "fits"]
    assert patch["fits"].items() <= done.cases[0]["effective"].items()
