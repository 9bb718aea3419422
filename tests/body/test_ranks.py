"""Bodies that start ranks, which talk over the virtual GPU's NCCL."""

import pytest
from support import virtual_gpu

from pytest_fitcheck._core.units import GIB

pytestmark = virtual_gpu

RANK = """
import os, signal, sys, time
import torch, torch.distributed as dist

def main(rank, what, store=None):
    torch.cuda.set_device(rank)
    if what == "fail noticed":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    dist.init_process_group("nccl", init_method=store, rank=rank, world_size=2)
    total = torch.tensor([rank + 1.0], device="cuda")
    dist.all_reduce(total)
    assert total.item() == 3
    if rank == 1 and what.startswith("fail"):
        total + torch.ones(2) if what == "fail on devices" else {}["missing"]
    if what == "fail unnoticed":
        time.sleep(1000)
    if rank == 1 and what == "hang":
        time.sleep(1000)
    if rank == 1 and what.isdigit():
        held = torch.empty(int(what) * 2**30, dtype=torch.uint8, device="cuda")
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    main(int(os.environ["LOCAL_RANK"]), sys.argv[1])
"""
TESTS = """
import subprocess, sys
import torch
import rank

def torchrun(what, ranks=2):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return subprocess.run([*launch, f"--nproc-per-node={ranks}", "rank.py", what])

def spawn(what, folder):
    torch.multiprocessing.spawn(rank.main, [what, (folder / "store").as_uri()], nprocs=2)
"""


@pytest.fixture
def plan(run, pytester):
    def plan(source, *options):
        pytester.makepyfile(rank=RANK)
        return run("--fitcheck-body", "--fitcheck-target=2xt4", *options, source=TESTS + source)

    return plan


def test_the_fullest_card_decides_and_a_failure_is_named(plan):
    fits, too_big, failed = plan("""
def test_fits(tmp_path): spawn("5", tmp_path)
def test_too_big(): assert torchrun("20").returncode == 0
def test_failed(): torchrun("fail").check_returncode()
""").cases
    assert fits["verdict"] == "fits", fits["reason"]
    assert 5 * GIB < fits["peak_reserved_bytes"] < 5.1 * GIB
    assert fits["required_bytes"] > 6 * GIB  # with NCCL's buffers
    assert too_big["verdict"] == "too_big", too_big["reason"]
    assert too_big["required_bytes"] > 20 * GIB
    assert "rank 1 ran out of memory, at rank.py:19" in too_big["reason"]
    assert failed["verdict"] == "unknown"
    assert "rank 1 raised KeyError: 'missing', at rank.py:13" in failed["reason"]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ('spawn("fail noticed", tmp_path)', "KeyError: 'missing'"),
        pytest.param(
            'spawn("fail unnoticed", tmp_path)', "KeyError: 'missing'", marks=pytest.mark.slow
        ),
        pytest.param(
            'torchrun("fail on devices").check_returncode()',
            "RuntimeError: Expected all tensors to be on the same device",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_error_of_a_rank_fails_whether_or_not_another_waits_for_it(plan, body, words):
    case = plan(f"def test_it(tmp_path): {body}").case
    assert case["verdict"] == "fails", case["reason"]
    assert f"rank 1 raised {words}" in case["reason"]
    assert ", at rank.py:13" in case["reason"]


def test_a_rank_that_hangs_is_named(plan):
    case = plan('def test_it(tmp_path): spawn("hang", tmp_path)', "-ofitcheck_timeout=30").case
    assert case["verdict"] == "unknown"
    assert "rank 0 waited for rank 1 in ncclAllReduce" in case["reason"]


def test_ranks_that_would_outgrow_the_ram_are_unknown(plan, monkeypatch):
    monkeypatch.setattr(
        "pytest_fitcheck._control.launch.body_child.free_ram_for_child", lambda: 2 * GIB
    )
    case = plan('def test_it(): torchrun("0", ranks=12)').case
    assert case["verdict"] == "unknown"
    assert "its 12 ranks would take at least" in case["reason"]
