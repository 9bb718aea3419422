"""A plan beside its base, the lanes of bodies, and the ``gate`` and ``merge`` commands."""

import json
import shutil
import subprocess
import sys

import pytest
from support import plan_in, virtual_gpu

pytestmark = [virtual_gpu, pytest.mark.xdist_group("pull requests")]

LIBRARY = """
import torch

def take(gib):
    return torch.empty(int(gib * 2**30), dtype=torch.uint8, device="cuda")

def shared():
    return torch.empty(SIZE * 2**30, dtype=torch.uint8, device="cuda")
"""
HEAD = "import pytest, torch\nfrom library import shared, take\nKEPT = []\n"
# Each test's body on the base, and on the branch.
TESTS = {
    "same": ("take(1)", "take(1)"),
    "old_unknown": ("import no_such_package", "import no_such_package"),
    "old_too_big": ("take(99)", "take(99)"),
    "within_tolerance": ("take(4)", "take(4.1)"),
    "shrinks": ("take(8)", "take(2)"),
    "gone": ("take(1)", None),
    "new": (None, "take(1)"),
    "grows": ("shared()", "shared()"),
    "grows_too": ("shared()", "shared()"),
    "leaves_its_card": ("take(14)", "take(14.7)"),
    "skips": ("take(1)", "pytest.skip('later')"),
    "turns_unknown": ("take(1)", "import no_such_package"),
    "breaks": ("take(1)", "torch.ones(2).cuda() + torch.ones(2)"),
    "new_too_big": (None, "take(99)"),
    "leaks": ("take(1)", "KEPT.append(take(1))"),
}
WORSE = set(list(TESTS)[7:])
LANES = """
import pytest, torch
from library import take

def test_no_card():
    assert torch.ones(2).sum() == 2

@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a card")
def test_skipped_without_one():
    pass

def test_small():
    take(1)

def test_tight():
    take(14)

@pytest.mark.fits(memory="20GiB")
def test_declared():
    import no_such_package
"""


def write(folder, side, tests=TESTS):
    (folder / "pytest.ini").touch()
    (folder / "library.py").write_text(f"{LIBRARY}SIZE = {1 + side}\n")
    bodies = (f"def test_{n}():\n    {b[side]}\n" for n, b in tests.items() if b[side])
    (folder / "test_it.py").write_text(HEAD + "".join(bodies))


def command(folder, *arguments):
    fitcheck = [sys.executable, "-m", "pytest_fitcheck", *arguments]
    return subprocess.run(fitcheck, cwd=folder, capture_output=True, text=True)


def named(plan):
    return {name for name in TESTS for each in plan.report["failures"] if f"_{name} " in each}


@pytest.fixture(scope="module")
def branch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("branch")
    write(folder, 0)
    plan_in(folder, "--fitcheck-target=t4")
    (folder / "plan.json").rename(folder / "base.json")
    unchanged = plan_in(folder, "--fitcheck-target=t4", "--fitcheck-base=base.json")
    assert (unchanged.returncode, unchanged.report["failures"]) == (0, [])
    write(folder, 1)
    return plan_in(folder, "--fitcheck-target=t4", "--fitcheck-base=base.json")


@pytest.fixture
def copy(branch, tmp_path):
    return shutil.copytree(branch.folder, tmp_path / "copy")


def test_only_what_got_worse_fails(branch):
    assert (branch.returncode, named(branch)) == (1, WORSE)
    assert "8 worse, 1 better, 2 new, 1 gone; 2 with trouble that the base has too" in branch.text


def test_growth_names_its_line_once(branch):
    assert "library.py:8 holds 1.0 GiB more; likewise test_it.py::test_grows_too" in branch.text


def test_only_a_pattern_that_the_base_lacks_accepts_a_change(copy):
    (copy / "fitcheck-accept").mkdir()
    (copy / "fitcheck-accept/12.txt").write_bytes(
        b"\xef\xbb\xbftest_it.py::test_grow*\r\n# why\r\ntest_it.py::test_breaks\r\n"
    )
    options = ["--fitcheck-target=t4", "--fitcheck-base=base.json"]
    plan = plan_in(copy, *options)
    assert named(plan) == WORSE - {"grows", "grows_too"}
    assert "`test_it.py::test_breaks` in fitcheck-accept/ matches no change" in plan.text
    base = json.loads((copy / "base.json").read_text()) | {"accepted": plan.report["accepted"]}
    base["hardware"]["versions"]["torch"] = "2.0.0"
    (copy / "base.json").write_text(json.dumps(base))
    (copy / "fitcheck-accept/13.txt").write_text("fails: test_it.py::test_breaks")
    plan = plan_in(copy, *options)
    assert named(plan) == WORSE - {"breaks"}
    assert "the base was planned with torch 2.0.0" in plan.text


def test_a_file_that_is_no_longer_collected_has_lost_its_verdicts(copy):
    (copy / "test_it.py").write_text("import pytest\npytest.importorskip('no_such_package')\n")
    (copy / "test_new.py").write_text("import no_such_package")
    plan = plan_in(copy, "--fitcheck-target=t4", "--fitcheck-base=base.json")
    assert plan.returncode == 1
    assert "test_it.py skips itself" in plan.text
    assert "WORSE test_new.py cannot be collected" in plan.text


@pytest.mark.parametrize("text", [None, "", '{"schema": 1', "[]", '{"schema": 1, "cases": []}'])
def test_a_missing_or_damaged_base_is_an_error(pytester, text):
    if text is not None:
        (pytester.path / "base.json").write_text(text)
    done = pytester.runpytest(
        "--fitcheck-body", "--fitcheck-target=t4", "--fitcheck-base=base.json"
    )
    assert done.ret == pytest.ExitCode.USAGE_ERROR
    assert "base.json" in done.stderr.str()


@pytest.mark.slow
def test_lanes_hold_and_shards_make_the_same_plan(tmp_path):
    write(tmp_path, 0, {"same": TESTS["same"]})
    (tmp_path / "test_lanes.py").write_text(LANES)
    whole = plan_in(tmp_path, "--fitcheck-target=cpu,t4,l4").report["lanes"]
    assert {card: [t.rpartition("::test_")[2] for t in tests] for card, tests in whole.items()} == {
        "cpu": ["no_card"],
        "t4": ["same", "skipped_without_one", "small"],
        "l4": ["declared", "tight"],
    }
    for shard in "12":
        plan_in(tmp_path, "--fitcheck-target=cpu,t4,l4", f"--fitcheck-shard={shard}/2")
        (tmp_path / "plan.json").rename(tmp_path / f"{shard}.json")
    assert command(tmp_path, "merge", "1.json", "2.json", "--json=all.json").returncode == 0
    assert json.loads((tmp_path / "all.json").read_text())["lanes"] == whole


def test_each_test_is_in_one_group_of_pytest_split_though_cards_collect_others(tmp_path):
    source = "import torch\ndef test_a(): pass\ndef test_b(): pass\n"
    source += "if torch.cuda.get_device_capability() >= (8, 0):\n    def test_c(): pass\n"
    (tmp_path / "test_it.py").write_text(source)
    for group in "12":
        plan_in(tmp_path, "--fitcheck-target=t4,l4", "--splits=2", f"--group={group}")
        (tmp_path / "plan.json").rename(tmp_path / f"{group}.json")
    assert command(tmp_path, "merge", "1.json,2.json", "--json=all.json").returncode == 0
    whole = json.loads((tmp_path / "all.json").read_text())
    verdicts = [(case["nodeid"][-1], case["verdict"]) for case in whole["cases"]]
    assert verdicts == [
        *[("a", "fits")] * 2,
        *[("b", "fits")] * 2,
        ("c", "unsupported"),
        ("c", "fits"),
    ]
    (tmp_path / "2.json").write_text(json.dumps(whole | {"cards": ["h100"]}))
    refused = command(tmp_path, "merge", "1.json", "2.json", "--json=all.json")
    assert (refused.returncode, "different targets" in refused.stderr) == (2, True)


def test_the_gate_plans_the_merge_base_once_and_leaves_the_checkout_alone(tmp_path):
    def git(*arguments):
        who = ["-c", "user.name=a", "-c", "user.email=a@example.com"]
        return subprocess.check_output(["git", *who, *arguments], cwd=tmp_path)

    git("init", "-qb", "main")
    (tmp_path / ".gitignore").write_text("__pycache__\n")
    for side in (0, 1):
        write(tmp_path, side, {name: TESTS[name] for name in ("grows", "old_unknown")})
        git("add", "-A")
        git("commit", "-qm", "A change")
        git("checkout", "-qB", "branch")
    first, second = (command(tmp_path, "gate", "--target=t4", "--base=main") for _ in "12")
    assert (first.returncode, second.returncode) == (1, 1), first.stdout + first.stderr
    assert "WORSE test_it.py::test_grows" in first.stdout
    assert ["planning the merge base" in done.stdout for done in (first, second)] == [True, False]
    assert git("status", "--porcelain") == b""
    lost = command(tmp_path, "gate", "--target=t4", "--base=no-such-branch")
    assert (lost.returncode, "no merge base" in lost.stderr) == (2, True)
