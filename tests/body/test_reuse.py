"""Running no body twice: sharing among cards, and the cache between runs."""

import re
import shutil

import pytest
from support import plan_in, virtual_gpu

from pytest_fitcheck._core.units import GIB

pytestmark = [virtual_gpu, pytest.mark.xdist_group("reuse")]

HEAD = """
import ctypes, os, pathlib, subprocess
import torch

def take(gib):
    torch.empty(int(gib) * 2**30, dtype=torch.uint8, device="cuda")

def test_{}():
    """
# Each body takes 1 GiB, and 2 GiB after the edits.
READERS = {
    "module": "import sizes; take(sizes.SIZE)",
    "file": "take(pathlib.Path('size.txt').read_text())",
    "native": "take(os.read(ctypes.CDLL(None).open(b'native.txt', 0), 1))",
    "folder": "take(len(os.listdir('parts')))",
    "missing": "take(1 + os.path.exists('flag'))",
    "variable": "take(os.environ.get('SIZE', 1))",
    "child": "take(subprocess.check_output(['cat', 'child.txt']))",
}
FILES = {"sizes.py": "SIZE = {}", "size.txt": "{}", "native.txt": "{}", "child.txt": "{}"}
CARDS = """
import torch

def test_host_only():
    assert torch.ones(2).sum() == 2

def test_any_card():
    torch.empty(2**30, device="cuda")

def test_larger():
    torch.empty(5 * 2**30, device="cuda")

def test_by_capability():
    torch.empty(torch.cuda.get_device_capability()[1] * 2**28, device="cuda")

def test_by_memory():
    torch.empty(torch.cuda.get_device_properties(0).total_memory // 8, device="cuda")

def test_by_kernel():
    q = torch.ones(1, 8, 2048, 64, device="cuda", dtype=torch.bfloat16)
    torch.nn.functional.scaled_dot_product_attention(q, q, q)
"""
ASKING = {
    "asks.py": """
import functools, pytest, torch

STATE = {}

@functools.cache
def is_new():
    return torch.cuda.get_device_capability() >= (8, 0)

def needs_new(test):
    return pytest.mark.skipif(not is_new(), reason="old card")(test)

def needs_large(test):
    STATE["memory"] = torch.cuda.get_device_properties(0).total_memory
    return test
""",
    "test_marks.py": """
import socket, subprocess, torch
import asks

subprocess.run(["nvidia-smi", "--query-gpu=count"], capture_output=True)
socket.socket(type=socket.SOCK_DGRAM).connect(("127.0.0.1", 53))  # as a look-up starts

def test_plain():
    torch.empty(2**20, device="cuda")

@asks.needs_new
def test_first_mark(): pass

@asks.needs_new
def test_second_mark(): pass

def test_by_fixture(test_size):
    torch.empty(test_size, device="cuda")

def test_remembered():
    torch.empty(2**20 if asks.is_new() else 2**21, device="cuda")
""",
    "conftest.py": """
import pytest, torch

@pytest.fixture(params=[torch.cuda.get_device_capability()[1] * 2**20], ids=["size"])
def test_size(request):
    return request.param
""",
    "test_named.py": """
import pytest, torch

@pytest.mark.skipif((MINOR := torch.cuda.get_device_capability()[1]) < 0, reason="")
def test_names(): pass

def test_by_name():
    torch.empty(MINOR * 2**20, device="cuda")
""",
    "test_order.py": """
import torch

def test_asks():
    torch.cuda.get_device_name()

def test_after(): pass
""",
}
HANDED_ON = {
    "global": "KEPT = {'size': 1}\ndef kept(): return KEPT",
    "attribute": "class Kept:\n    sizes = {'size': 1}\ndef kept(): return Kept.sizes",
    "fixture": "def kept(): return {'size': 1}",
}
HANDING_ON = """
import pytest, torch

{}

@pytest.fixture(scope="{}")
def sizes():
    return kept()

def test_first(sizes):
    sizes["size"] = torch.cuda.get_device_capability()[1]

def test_second(sizes):
    torch.empty(sizes["size"] * 2**20, dtype=torch.uint8, device="cuda")
"""
KEPT = """
import torch
import asks

@asks.needs_large
def test_marked(): pass

def test_other():
    torch.empty(asks.STATE["memory"] // 8, dtype=torch.uint8, device="cuda")
"""


def peaks(plan):
    return {
        (case["nodeid"], case["target"]): (case["verdict"], attempt["peak_allocated_bytes"])
        for case in plan.report["cases"]
        for attempt in case["attempts"][:1]
    }


def reused(plan):
    return {name for name, case in plan.cases.items() if case["cached"]}


def write(folder, size):
    for name, text in FILES.items():
        (folder / name).write_text(text.format(size))
    (folder / "parts" / str(size)).mkdir(parents=True)


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reuse")
    (folder / "pytest.ini").touch()
    write(folder, 1)
    for name, body in READERS.items():
        (folder / f"test_{name}.py").write_text(HEAD.format(name) + body)
    assert reused(plan_in(folder, "--fitcheck-target=t4")) == set()
    return folder


@pytest.fixture
def copy(planned, tmp_path):
    """A fresh checkout at another path, with the cache restored."""
    return shutil.copytree(planned, tmp_path / "copy", copy_function=shutil.copyfile)


def test_another_checkout_selection_and_verbosity_reuse_the_cases(copy):
    plan = plan_in(copy, "--fitcheck-target=t4", "-v", "-k", "not folder")
    assert reused(plan) >= set(READERS) - {"folder", "child"}
    assert "came from the cache" in plan.text


@pytest.mark.parametrize("name", ["native", "variable"])
def test_one_change_is_seen_and_named(copy, name):
    (copy / "native.txt").write_text("2" if name == "native" else "1")
    variables = {"SIZE": "2"} if name == "variable" else {}
    plan = plan_in(copy, "--fitcheck-target=t4", "-v", f"test_{name}.py", **variables)
    assert [peak for _, peak in peaks(plan).values()] == [2 * GIB]


def test_whatever_a_test_has_read_is_read_again(copy):
    write(copy, 2)
    (copy / "flag").touch()
    plan = plan_in(copy, "--fitcheck-target=t4", "-v", SIZE="2")
    assert {peak for _, peak in peaks(plan).values()} == {2 * GIB}
    assert "has changed" in plan.text


def test_an_edit_to_one_test_file_reruns_only_its_tests(copy):
    (copy / "test_file.py").write_text(HEAD.format("file") + "take(3)")
    plan = plan_in(copy, "--fitcheck-target=t4", "--ignore=test_child.py")
    assert reused(plan) == set(READERS) - {"file", "child"}
    assert plan.cases["file"]["attempts"][0]["peak_allocated_bytes"] == 3 * GIB


def test_sharing_among_cards_changes_no_verdict_or_peak(tmp_path):
    (tmp_path / "test_it.py").write_text(CARDS)
    together, alone = peaks(plan_in(tmp_path, "--fitcheck-target=t4,l4,l40s")), {}
    for card in ("t4", "l4", "l40s"):
        alone |= peaks(plan_in(tmp_path, f"--fitcheck-target={card}", "--cache-clear"))
    assert together == alone
    assert len({together["test_it.py::test_by_kernel", card] for card in ("t4", "l4")}) == 2


def test_a_fact_counts_only_for_the_tests_that_it_can_reach(tmp_path):
    for name, text in ASKING.items():
        (tmp_path / name).write_text(text)
    plan = plan_in(tmp_path, "--fitcheck-target=t4,l4", "-v", "-n1")
    found = {(test.partition("::test_")[2], card): v for (test, card), v in peaks(plan).items()}
    for name in ("first_mark", "second_mark"):
        assert [found[name, card][0] for card in ("t4", "l4")] == ["unsupported", "fits"]
    assert found["remembered", "t4"][1] == 2 * found["remembered", "l4"][1]
    ran = set(re.findall(r"::test_(\S+) ran on l4", plan.text))
    assert ran == {name for name, _ in found} - {"plain", "after"}
    again = plan_in(tmp_path, "--fitcheck-target=t4,l4", "test_marks.py", UNRELATED="1")
    assert all(case["cached"] for case in again.report["cases"])


@pytest.mark.slow
def test_a_slow_first_test_does_not_stop_the_renewal_of_processes(tmp_path):
    (tmp_path / "test_it.py").write_text("""
import time, torch
def test_asks(): torch.cuda.get_device_name()
def test_slow():
    if torch.cuda.get_device_name().endswith("T4"): time.sleep(13)
def test_after(): pass
""")
    plan = plan_in(tmp_path, "--fitcheck-target=t4,l4", "-v", "-n1")
    assert set(re.findall(r"::test_(\S+) ran on l4", plan.text)) == {"asks", "slow"}


def test_a_fact_that_a_decorator_keeps_counts_for_every_test(tmp_path):
    (tmp_path / "asks.py").write_text(ASKING["asks.py"])
    (tmp_path / "test_it.py").write_text(KEPT)
    found = peaks(plan_in(tmp_path, "--fitcheck-target=t4,l4"))
    assert found["test_it.py::test_other", "t4"][1] < found["test_it.py::test_other", "l4"][1]


def test_a_fact_that_a_test_hands_on_reaches_the_next(tmp_path):
    for name, code in HANDED_ON.items():
        scope = "module" if name == "fixture" else "function"
        (tmp_path / f"test_{name}.py").write_text(HANDING_ON.format(code, scope))
    found = peaks(plan_in(tmp_path, "--fitcheck-target=t4,l4"))
    for name in HANDED_ON:
        sizes = [found[f"test_{name}.py::test_second", card][1] for card in ("t4", "l4")]
        assert sizes == [5 * 2**20, 9 * 2**20]
