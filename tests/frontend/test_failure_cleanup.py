import sys
from pathlib import Path


def test_running_out_in_a_test_fails_it_and_says_what_was_expected(run):
    source = """
import pytest, torch

@pytest.mark.fits(memory="5MiB")
def test_it():
    held = torch.ones(2 << 20)
    torch.empty(1 << 60, dtype=torch.uint8)

def test_on_purpose():
    with pytest.raises(RuntimeError):
        torch.empty(1 << 60, dtype=torch.uint8)
"""
    done = run("--fitcheck-report=r.md", source=source)
    done.assert_outcomes(failed=1, passed=1)
    assert "the test FAILED" in Path("r.md").read_text()
    lines = [
        "predicted: 5.0 MiB (declared)",
        "actual: 8.0 MiB (measured)*",
        "others holding memory: *",
    ]
    done.result.stdout.fnmatch_lines(lines)


FAILS = """
import gc, weakref, pytest, torch
seen = []

def inner(tensor):
    seen.append(weakref.ref(tensor))
    raise ValueError

def test_fails():
    local = torch.ones(3)
    try:
        inner(local)
    except ValueError as error:
        raise KeyError from error

@pytest.fixture
def freed(): return seen[0]() is None

def test_next(freed): assert freed
"""


def test_a_failures_tensors_are_freed_before_the_next_setup(run):
    done = run("--showlocals", source=FAILS)
    done.assert_outcomes(failed=1, passed=1)
    assert "local = tensor([1., 1., 1.])" in done.text


def test_the_debugger_still_sees_them(pytester):
    pytester.makepyfile(FAILS)
    result = pytester.run(
        sys.executable, "-m", "pytest", "--fitcheck", "--pdb", "-x", stdin=b"p local * 7\nc\n"
    )
    assert "tensor([7., 7., 7.])" in result.stdout.str()


def test_memory_left_behind_is_reported_under_its_owner(run):
    source = """
import pytest, torch
pytestmark = pytest.mark.fits(memory="1GiB")
kept = []

@pytest.fixture
def own(): return torch.ones(5 << 20)

@pytest.fixture(scope="module")
def shared(): return torch.ones(6 << 20)

def test_clean(own, shared): torch.ones(7 << 20)
def test_leaks(): kept.append(torch.ones(4 << 20))

class TestClass:
    @classmethod
    def setup_class(cls): cls.net = torch.ones(8 << 20)
    def test_a(self): pass
    def test_b(self): pass

def test_last(shared): pass
"""
    done = run(source=source)
    assert done.report["leaks"] == {
        "test_it.py::test_leaks": 16 << 20,
        "test_it.py::TestClass": 32 << 20,
    }
    assert "left behind: test_it.py::test_leaks keeps 16.0 MiB" in done.text


def test_suspended_generators_and_tasks_survive_and_finished_ones_are_freed(run):
    source = """
import asyncio, sys, weakref, pytest, torch
seen = []

def errors():
    while True:
        try:
            raise ValueError
        except ValueError as error:
            yield error

async def stream():
    for error in errors():
        try:
            raise KeyError
        except KeyError as caught:
            yield caught

async def step(): return await anext(STREAM)
GENERATOR, STREAM, LOOP = errors(), stream(), asyncio.new_event_loop()

def finishes():
    local = torch.ones(3)
    seen.append(weakref.ref(local))
    yield 1 / 0

def test_generator(): raise next(GENERATOR)
def test_stream(): raise LOOP.run_until_complete(step())
def test_finished(): next(finishes())

def test_next():
    assert isinstance(next(GENERATOR), ValueError)
    assert isinstance(LOOP.run_until_complete(step()), KeyError)
    assert seen[0]() is None or sys.version_info < (3, 11)
"""
    run(source=source).assert_outcomes(failed=3, passed=1)
