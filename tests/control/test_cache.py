from support import TINY_LLAMA, write_config

from pytest_fitcheck._control.cache import Cache

TWICE = """
import pytest

@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.fits(model="model")
def test_it(n): pass
"""


def cached(done):
    return [case["cached"] for case in done.cases]


def test_results_last_until_something_changes(run, pytester, monkeypatch):
    write_config(pytester.path / "model", TINY_LLAMA)
    first = run(source=TWICE)
    assert cached(first) == [False, True]
    with monkeypatch.context() as patch:
        patch.setattr("pytest_fitcheck._control.checker.host_worker", lambda threads: Unusable())
        again = run()
    assert cached(again) == [True, True]
    assert again.cases[1] == first.cases[1]

    assert cached(run("--fitcheck-memory=1GiB")) == [False, True]
    write_config(pytester.path / "model", {**TINY_LLAMA, "num_hidden_layers": 3})
    assert run().cases[0]["required_bytes"] > first.cases[0]["required_bytes"]
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    assert cached(run()) == [False, True]


class Unusable:
    def close(self):
        pass


def test_a_change_to_imported_code_or_read_data_is_seen(run, pytester):
    source = """
import pathlib, pytest

def build():
    import layers
    return layers.make(int(pathlib.Path("width.txt").read_text()))

def step(model, batch, optimizer): pass

@pytest.mark.fits(model=build, step=step)
def test_it(): pass
"""
    layers = "import torch\ndef make(width): return torch.nn.Linear(width, {}, bias=False)"
    pytester.makepyfile(layers=layers.format(10))
    pytester.maketxtfile(width="10")
    assert run(source=source, fresh=True).case["required_bytes"] == 400
    assert run(fresh=True).case["cached"]
    pytester.makepyfile(layers=layers.format(100))
    assert run(fresh=True).case["required_bytes"] == 4000
    pytester.maketxtfile(width="20")
    assert run(fresh=True).case["required_bytes"] == 8000


def test_a_damaged_entry_is_a_miss(tmp_path):
    cache = Cache(tmp_path)
    cache.put("key", {"need": 100}, {})
    assert cache.get("key") == ({"need": 100}, {})
    (entry,) = tmp_path.iterdir()
    whole = entry.read_bytes()
    for damage in (b"", whole[:-3], whole.replace(b": 100", b": 900"), b"\xff\x00", b"[]"):
        entry.write_bytes(damage)
        assert cache.get("key") is None


def test_a_folder_that_cannot_be_written_costs_only_time(run, pytester):
    write_config(pytester.path / "model", TINY_LLAMA)
    done = run("-ofitcheck_cache_dir=test_it.py/cache", source=TWICE)
    assert (done.ret, done.verdicts) == (0, ["fits", "fits"])


def test_failures_that_may_pass_are_not_kept(run, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    run(source="import pytest\n@pytest.mark.fits('nobody/nothing')\ndef test_it(): pass")
    case = run().case
    assert (case["verdict"], case["cached"]) == ("unknown", False)
    assert "offline mode is on" in case["reason"]
