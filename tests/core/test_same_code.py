"""A dry run runs the code that the test will, or else it is no evidence.

Under the cap, a layer of width 64 fits and one of width 4096 does not.
"""

import pytest
from support import virtual_gpu

CAP = "--fitcheck-memory=32MiB"
SIZES = """
import dataclasses, functools, torch
WIDTH, TABLE, DTYPE = 4096, {"width": 4096}, torch.float32

@dataclasses.dataclass(frozen=True)
class Config:
    width: int = 4096

CONFIG, SHARED = Config(), torch.empty(4096)

KEY, FEW = "WIDTH", torch.tensor([4096])

@functools.singledispatch
def overloaded(value): return 0

@overloaded.register
def _(value: int): return WIDTH

def width(): return WIDTH
def by_default(width=4096): return width
partial = functools.partial(by_default, width=4096)

class Holder:
    WIDTH = 4096
    @classmethod
    def width(cls): return cls.WIDTH
"""
HEAD = """
import os, pytest, sizes, torch
from unittest import mock

def step(model, batch, optimizer): pass
pytestmark = pytest.mark.fits(step=step)
"""
TEST = (
    HEAD
    + """
def build():
    width = {width}
    return torch.nn.Linear(width, width)

{decorator}
@pytest.mark.fits(model=build)
def test_it(fit): assert fit.load().in_features == 64
"""
)


@pytest.mark.parametrize(
    ("width", "patch", "verdict"),
    [
        ("sizes.WIDTH", "sizes.WIDTH = 64", "fits"),
        ("sizes.width()", "def pytest_configure(): sizes.WIDTH = 64", "fits"),
        ("getattr(sizes, 'WIDTH')", "sizes.WIDTH = 64", "fits"),
        ("sizes.TABLE['width']", "sizes.TABLE['width'] = 64", "fits"),
        ("sizes.CONFIG.width", "sizes.CONFIG = sizes.Config(64)", "fits"),
        ("sizes.width()", "sizes.width = lambda: 64", "fits"),
        ("sizes.by_default()", "sizes.by_default.__defaults__ = (64,)", "fits"),
        ("sizes.partial()", "sizes.partial.keywords['width'] = 64", "unknown"),
        ("sizes.Holder.width()", "sizes.Holder.WIDTH = 64", "fits"),
        ("len(sizes.SHARED)", "sizes.SHARED = sizes.SHARED[:64]", "unknown"),
        ("int(sizes.FEW[0])", "sizes.FEW[0] = 64", "unknown"),
        ("sizes.overloaded(1)", "sizes.WIDTH = 64", "fits"),
        ("sizes.width()", "sizes.width = mock.Mock(return_value=64)", "unknown"),
    ],
)
def test_what_conftest_patches(run, pytester, width, patch, verdict):
    pytester.makepyfile(sizes=SIZES)
    pytester.makeconftest(f"import sizes\nfrom unittest import mock\n{patch}")
    done = run(CAP, source=TEST.format(width=width, decorator=""))
    done.assert_outcomes(passed=1)
    assert done.verdicts == [verdict], done.case["reason"]


@pytest.mark.parametrize(
    ("width", "fixture", "decorator"),
    [
        ("sizes.width()", "monkeypatch.setattr(sizes, 'WIDTH', 64)", ""),
        ("sizes.width()", "monkeypatch.setattr('sizes.WIDTH', 64)", ""),
        ("sizes.width()", "sizes.WIDTH = 64", ""),
        ("sizes.TABLE['width']", "monkeypatch.setitem(sizes.TABLE, 'width', 64)", ""),
        ("int(os.getenv('WIDTH', 4096))", "monkeypatch.setenv('WIDTH', '64')", ""),
        ("sizes.TABLE['width']", "sizes.TABLE.update(width=64)", ""),
        ("int(os.getenv(sizes.KEY, 4096))", "monkeypatch.setenv(sizes.KEY, '64')", ""),
        ("64 * os.path.exists('sizes.py')", "monkeypatch.chdir('.')", ""),
        ("sizes.width()", "pass", "@mock.patch('sizes.WIDTH', 64)"),
        ("sizes.width()", "pass", "@mock.patch.multiple(sizes, DTYPE=None, WIDTH=64)"),
        ("sizes.TABLE['width']", "pass", "@mock.patch.dict(sizes.TABLE, width=64)"),
        ("int(os.getenv('WIDTH', 4096))", "pass", "@mock.patch.dict(os.environ, WIDTH='64')"),
    ],
)
def test_what_a_fixture_will_patch_is_unknown(run, pytester, width, fixture, decorator):
    pytester.makepyfile(sizes=SIZES)
    small = f"@pytest.fixture(autouse=True)\ndef small(monkeypatch): {fixture}"
    pytester.makeconftest(f"import pytest, sizes\n{small}")
    done = run(CAP, source=TEST.format(width=width, decorator=decorator))
    done.assert_outcomes(passed=1)
    assert done.verdicts == ["unknown"]
    assert "which the mark's functions read" in done.case["reason"]


@pytest.mark.parametrize("probe", ["simulate", pytest.param("virtual", marks=virtual_gpu)])
def test_a_patch_holds_beside_a_value_that_hangs_on_the_card(run, pytester, probe):
    pytester.makepyfile(sizes="import torch\nWIDTH, ROWS = 4096, 1 + torch.cuda.is_available()")
    pytester.makeconftest("import sizes\nsizes.WIDTH = 1024")
    source = TEST.format(width="sizes.WIDTH * sizes.ROWS", decorator="")
    done = run(
        "--fitcheck-plan", "--fitcheck-target=t4", f"--fitcheck-probe={probe}", source=source
    )
    assert done.case["breakdown"]["weights"] == 2048 * 2049 * 4


def test_functions_of_one_name_and_what_an_earlier_dry_run_left(run, pytester):
    pytester.makepyfile(sizes=SIZES)
    source = f"""{HEAD}
import functools
GROWN = []

def build(width=64): return torch.nn.Linear(width, width)
first = build
def build(): return torch.nn.Linear(4096, 4096)

def doubles():
    torch.set_default_dtype(torch.float64)
    return torch.nn.Linear(4, 4)

def grows():
    GROWN.append(None)
    return torch.nn.Linear(2000 * len(GROWN), 2000)

@functools.cache
def remembered(): return torch.nn.Linear(2300, 2300)
def remembers(): return remembered()

def patches():
    torch.nn.Linear = lambda *args: torch.nn.Embedding(4096, 4096)
    return torch.nn.Embedding(4, 4)

def plain(): return torch.nn.Linear(2300, 2300)

@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize("model", [first, build, doubles, grows, remembers, patches, plain])
def test_it(model, batch_size): pass
"""
    done = run(CAP, source=source)
    assert done.verdicts == ["fits"] * 2 + ["too_big"] * 2 + ["fits"] * 10
    assert {case["required_bytes"] for case in done.cases[8:10] + done.cases[12:]} == {
        2300 * 2301 * 4
    }


def test_torchs_settings_in_the_tests_process_hold_in_the_dry_run(run, pytester):
    pytester.makepyfile(sizes=SIZES)
    source = TEST.format(width=64, decorator="")
    assert run(source=source).case["required_bytes"] == 64 * 65 * 4
    pytester.makeconftest("import torch\ntorch.set_default_dtype(torch.bfloat16)")
    assert run(fresh=True).case["required_bytes"] == 64 * 65 * 2


def change_file(pytester, monkeypatch):
    (pytester.path / "data" / "small").write_text("64")


def change_variable(pytester, monkeypatch):
    monkeypatch.setenv("LAYER_WIDTH", "64")


def add_module(pytester, monkeypatch):
    pytester.makepyfile(optional_sizes="WIDTH = 64")


READERS = """
import glob, importlib.util, os, pathlib, subprocess, sys

def optional():
    try:
        import optional_sizes
    except ImportError:
        return 4096
    return optional_sizes.WIDTH

def by_process():
    command = [sys.executable, "-c", "import os; print(len(os.listdir('data')))"]
    return 64 if int(subprocess.check_output(command)) else 4096
"""


@pytest.mark.parametrize(
    ("width", "change", "cached"),
    [
        ("64 if os.path.exists('data/small') else 4096", change_file, True),
        ("64 if sizes.glob.glob('data/*') else 4096", change_file, True),
        ("int(os.environ.get('LAYER_WIDTH', 4096))", change_variable, True),
        ("int(dict(os.environ).get('LAYER_WIDTH', 4096))", change_variable, False),
        ("sizes.optional()", add_module, False),
        ("sizes.by_process()", change_file, False),
    ],
)
def test_a_verdict_is_cached_only_with_all_that_it_read(
    run, pytester, monkeypatch, width, change, cached
):
    pytester.makepyfile(sizes=READERS)
    pytester.mkdir("data")
    assert run(CAP, source=TEST.format(width=width, decorator="")).verdicts == ["too_big"]
    assert run(CAP).case["cached"] == cached
    change(pytester, monkeypatch)
    assert run(CAP).verdicts == ["fits"]
