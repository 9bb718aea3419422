"""xdist workers on one device."""

import socket
import subprocess
import sys

import pytest
from support import TIMED, most_at_once, spans

from pytest_fitcheck._control.scheduling.sharing import Claim, Holder, grant


def test_a_cap_that_holds_two_runs_two_and_never_three(run, pytester):
    source = (
        TIMED
        + """
@pytest.mark.parametrize("n", range(24))
@pytest.mark.timeout(3)
@pytest.mark.fits(memory="400MiB")
def test_it(n): work(n)

@pytest.mark.fits(memory="1MiB", exclusive=True)
def test_alone(): work("alone", 0.1)
"""
    )
    run("-n4", "--fitcheck-memory=1GiB", source=source).assert_outcomes(passed=25)
    found = spans(pytester)
    assert most_at_once(found.values()) == 2
    start, end = found.pop("alone")
    assert all(
        other_end <= start or end <= other_start for other_start, other_end in found.values()
    )


def test_a_killed_worker_blocks_no_other(run):
    source = (
        TIMED
        + """
@pytest.mark.parametrize("n", range(6))
@pytest.mark.fits(memory="900MiB")
def test_it(n):
    time.sleep(0.1)
    if n == 0:
        os.kill(os.getpid(), 9)
"""
    )
    done = run("-n2", "--fitcheck-memory=1GiB", "-ofitcheck_wait=30", source=source)
    done.assert_outcomes(passed=5, failed=1)


def test_workers_that_hold_models_take_turns_and_do_not_deadlock(run, pytester):
    source = (
        TIMED
        + """
@pytest.fixture(scope="module")
def net():
    import torch
    return torch.ones(40 << 20, dtype=torch.uint8)

@pytest.mark.fits(memory="1MiB")
def test_first(net):
    pathlib.Path(f"{__name__}.ready").touch()
    while len(list(pathlib.Path().glob("*.ready"))) < 2:
        time.sleep(0.01)

@pytest.mark.parametrize("n", range(3))
@pytest.mark.fits(memory="30MiB")
def test_then(net, n): work(f"{__name__}{n}")
"""
    )
    pytester.makepyfile(test_a=source, test_b=source)
    done = run("-n2", "--dist=loadfile", "--fitcheck-memory=100MiB", "-ofitcheck_wait=30")
    done.assert_outcomes(passed=8)
    assert most_at_once(spans(pytester).values()) == 1  # two would fit, but for the models


def test_a_wait_spares_the_timeout_and_expires_as_an_error(run):
    source = (
        TIMED
        + """
pytestmark = pytest.mark.fits(memory="900MiB")

@pytest.mark.xdist_group("a")
def test_holder():
    pathlib.Path("held").touch()
    while not pathlib.Path("done").exists():
        time.sleep(0.01)

@pytest.mark.xdist_group("b")
class TestOthers:
    pytestmark = pytest.mark.fits(memory=None, device="cpu")

    def test_until_held(self):
        while not pathlib.Path("held").exists():
            time.sleep(0.01)

    @pytest.mark.timeout(1)
    @pytest.mark.xfail
    @pytest.mark.fits(memory="900MiB")
    def test_waiter(self): pass

    def test_done(self): pathlib.Path("done").touch()
"""
    )
    options = ("-n2", "--dist=loadgroup", "--fitcheck-memory=1GiB", "-ofitcheck_wait=1.5")
    done = run(*options, source=source)
    done.assert_outcomes(passed=3, errors=1)
    done.result.stdout.fnmatch_lines(["*waited 1.5 s * for 900.0 MiB, held by gw* (*test_holder*"])


def test_each_workload_is_probed_once_on_a_host(run, tiny):
    source = f"""
import pytest
@pytest.mark.parametrize("n", range(8))
@pytest.mark.fits({tiny!r})
def test_it(n): pass
"""
    done = run("-n2", "-pno:cacheprovider", "--fitcheck-probe=real", source=source)
    assert {case["worker"] for case in done.cases} == {"gw0", "gw1"}
    assert [case["cached"] for case in done.cases].count(False) == 1


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_socket_workers_with_their_own_caches_give_one_report(run, pytester, tiny, monkeypatch):
    pytester.makeini("[pytest]\nfitcheck_cache_dir = $OWN_CACHE")
    servers, options = [], []
    try:
        for name in ("one", "two"):
            monkeypatch.setenv("OWN_CACHE", str(pytester.path / name))
            port = free_port()
            command = [sys.executable, "-um", "execnet.script.socketserver", f"127.0.0.1:{port}"]
            servers.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
            assert any("Accept" in line for line in servers[-1].stdout)
            options += ["--tx", f"socket=127.0.0.1:{port}//chdir={pytester.path}"]
        source = f"""
import pytest
@pytest.mark.parametrize("batch_size", range(1, 7))
@pytest.mark.fits({tiny!r})
def test_it(batch_size): pass
"""
        done = run("--dist=load", *options, source=source, fresh=True)
    finally:
        for server in servers:
            server.kill()
            server.communicate()
    done.assert_outcomes(passed=6)
    assert done.verdicts == ["fits"] * 6
    assert {case["worker"] for case in done.cases} == set(done.report["workers"]) == {"gw0", "gw1"}
    assert "gw0, gw1: " in done.text
    assert all(any((pytester.path / name).glob("*.json")) for name in ("one", "two"))


def waiter(since, **fields):
    return Holder("waiter", waiting_since=since, waiting_for=["0"], **fields)


@pytest.mark.parametrize(
    ("me", "size", "others", "granted"),
    [
        (waiter(2), 40, [Holder("a", share={"0": 60})], True),
        (waiter(2), 41, [Holder("a", share={"0": 60})], False),
        (waiter(2), 1, [Holder("a", share={"0": 60}), waiter(1)], False),
        (waiter(2), 1, [Holder("a", share={"0": 0}, exclusive=True)], False),
        (waiter(1, resident={"0": 50}), 30, [waiter(2, resident={"0": 50})], True),
        (waiter(1), 60, [Holder("a", resident={"0": 50}, idle_since=99)], False),
        (waiter(1), 60, [Holder("a", resident={"0": 50}, idle_since=1)], True),
    ],
    ids=["room", "no-room", "no-overtaking", "exclusive", "all-wait", "between-tests", "idle"],
)
def test_the_policy(me, size, others, granted):
    assert grant(me, Claim({"0": 100}, size), others, now=100) == (["0"] if granted else None)
