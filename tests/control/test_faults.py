"""Full disks, kills, shared caches and absurd sizes: a clear answer, and nothing lost."""

import json
import signal
import stat
import subprocess
import sys

import filelock
import pytest
import torch
import transformers
from support import TINY_LLAMA, posix, simulate, write_config

from pytest_fitcheck import InvalidInput, Workload, check
from pytest_fitcheck._control.cache import Cache
from pytest_fitcheck._core.files import write_atomically

DECLARED = "import pytest\n@pytest.mark.fits(memory='1MiB')\ndef test_it(): pass"
OUTPUTS = {
    "fitcheck.lock": "--fitcheck-record",
    "plan.json": "--fitcheck-json=plan.json",
    "patch.yaml": "--fitcheck-patch=patch.yaml",
    "matrix.json": "--fitcheck-matrix=matrix.json",
    "report.html": "--fitcheck-report=report.html",
}
EARLIER = '{"version": 1, "measured": {"t4": {"test_other.py::test_it": 5}}, "simulated": {}}'
# Past this limit the kernel cuts a write short, and sends SIGXFSZ unless that is ignored.
LIMIT_FILES = """
import resource, signal, sys

def limit(event, args):
    if event == "open" and "{name}" in str(args[0]) and "x" in str(args[1]):
        signal.signal(signal.SIGXFSZ, signal.{action})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, resource.RLIM_INFINITY))

sys.addaudithook(limit)
"""


def start(*args):
    command = [sys.executable, "-B", "-m", "pytest", "-s", *args]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@posix
@pytest.mark.parametrize("action", ["SIG_DFL", "SIG_IGN"], ids=["killed", "disk-full"])
@pytest.mark.parametrize("name", OUTPUTS)
def test_a_write_that_is_cut_short_leaves_the_old_file(pytester, name, action):
    pytester.makepyfile(test_it=DECLARED, conftest=LIMIT_FILES.format(name=name, action=action))
    (pytester.path / name).write_text(EARLIER)
    process = start("-pno:cacheprovider", "--fitcheck-plan", "--fitcheck-target=t4", OUTPUTS[name])
    out, _ = process.communicate()
    assert (pytester.path / name).read_text() == EARLIER
    drafts = [draft.stat().st_size for draft in pytester.path.glob(".*.tmp")]
    if action == "SIG_DFL":
        assert (process.returncode, drafts) == (-signal.SIGXFSZ, [10])
    else:
        assert (process.returncode, drafts) == (1, [])
        assert f"{name}: File too large" in out


@posix
@pytest.mark.parametrize("action", ["SIG_DFL", "SIG_IGN"], ids=["killed", "disk-full"])
def test_a_cache_write_that_is_cut_short_leaves_the_old_entry(tmp_path, action):
    Cache(tmp_path).put("key", "old", {})
    script = LIMIT_FILES.format(name="key.json", action=action) + (
        "import pathlib\nfrom pytest_fitcheck._control.cache import Cache\n"
        "Cache(pathlib.Path(sys.argv[1])).put('key', 'new', {})"
    )
    status = subprocess.run([sys.executable, "-B", "-c", script, tmp_path]).returncode
    assert status == (-signal.SIGXFSZ if action == "SIG_DFL" else 0)
    assert Cache(tmp_path).get("key") == ("old", {})


@posix
def test_a_replaced_file_keeps_its_mode(tmp_path):
    path = tmp_path / "fitcheck.lock"
    path.touch(0o600)
    write_atomically(path, "new")
    assert (path.read_text(), stat.S_IMODE(path.stat().st_mode)) == ("new", 0o600)


def test_two_runs_share_one_cache_and_one_lock_file(pytester, tiny):
    source = f"import pytest\n@pytest.mark.fits({tiny!r})\ndef test_it(): pass"
    pytester.makepyfile(test_a=source, test_b=source)
    runs = [start(f"test_{n}.py", "--fitcheck-record", f"--fitcheck-json={n}.json") for n in "ab"]
    assert [(run.communicate(), run.returncode)[1] for run in runs] == [0, 0]
    cases = [json.loads((pytester.path / f"{n}.json").read_text())["cases"][0] for n in "ab"]
    assert sorted((c["verdict"], c["cached"]) for c in cases) == [("fits", False), ("fits", True)]
    (peaks,) = json.loads((pytester.path / "fitcheck.lock").read_text())["measured"].values()
    assert list(peaks) == ["test_a.py::test_it", "test_b.py::test_it"]


def test_a_suspended_run_does_not_hold_up_another_for_good(tmp_path):
    ticks = []
    with filelock.FileLock(tmp_path / "key.lock"):  # noqa: SIM117
        with Cache(tmp_path).lock("key", 0.1, lambda: ticks.append(1)):
            assert ticks == [1]


@pytest.mark.parametrize("length", [0, 1, 40, -1])
def test_a_truncated_config_is_invalid_and_named(tmp_path, length):
    (tmp_path / "config.json").write_text(json.dumps(TINY_LLAMA)[:length])
    decision = check(Workload(tmp_path), target="t4")
    assert decision.verdict == "invalid"
    assert f"{tmp_path / 'config.json'} is not valid JSON" in decision.reason


@pytest.mark.parametrize(
    "config",
    [
        {**TINY_LLAMA, "num_hidden_layers": 10**6},
        {"model_type": "qwen2", "num_hidden_layers": 10**12},
        {"model_type": "t5", "num_decoder_layers": 10**6},
        {"model_type": "resnet", "depths": [10**6, 1, 1, 1]},
        {"model_type": "llava", "vision_config": {"num_hidden_layers": 10**6}},
    ],
    ids=lambda config: config["model_type"],
)
def test_a_million_layers_are_not_built(tmp_path, config):
    decision = check(Workload(write_config(tmp_path, config)), target="t4", timeout=60)
    assert decision.verdict == "unknown"
    assert "layers, over the 4,096 that fitcheck builds" in decision.reason


def test_a_config_object_has_the_same_limit():
    assert "over the 4,096" in check(Workload(transformers.GPT2Config(n_layer=10**6))).reason


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"batch_size": 10**12}, {"target": "cpu", "probe": "real"}),
        ({"batch_size": 10**12, "mode": "generate", "new_tokens": 3}, {}),
        ({"batch_size": 10**12, "seq_len": 10**6}, {}),
        ({"seq_len": 10**12, "attention": "eager"}, {}),
        ({"new_tokens": 10**12, "mode": "generate"}, {}),
        ({"lora": 10**12}, {}),
    ],
    ids=str,
)
def test_an_absurd_size_is_too_big(tiny, fields, options):
    decision = check(Workload(tiny, heal=False, **fields), **{"target": "t4", **options})
    assert decision.verdict == "too_big", decision.reason
    assert decision.required_bytes > 10**14


def test_a_trillion_ranks_are_not_simulated(tiny):
    decision = check(Workload(tiny, gpus=10**12, parallel="fsdp"), target=f"{10**12}xt4")
    assert (decision.verdict, "over the 65,536 ranks" in decision.reason) == ("unknown", True)


@pytest.mark.parametrize("field", ["batch_size", "seq_len", "gpus", "lora", "memory"])
def test_what_torch_cannot_count_to_is_invalid(field):
    with pytest.raises(InvalidInput, match=r"largest size|at most"):
        Workload(**{field: 10**400})


@pytest.mark.parametrize(("size", "verdict"), [(10**30, "too_big"), (-64, "invalid")])
def test_a_size_in_a_config_that_no_tensor_can_have(tmp_path, size, verdict):
    model = write_config(tmp_path, {**TINY_LLAMA, "vocab_size": size})
    assert check(Workload(model), target="t4").verdict == verdict


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "5"])
def test_a_time_limit_has_to_be_positive(timeout):
    with pytest.raises(InvalidInput, match="timeout must be"):
        check(Workload(memory="1MiB"), timeout=timeout)


def overflows_a_seed(model, batch, optimizer):
    torch.manual_seed(10**30)


def test_another_kind_of_overflow_is_no_skip(tiny):
    assert simulate(Workload(tiny, step=overflows_a_seed)).outcome in ("unknown", "invalid")
