"""Where a mark's fields come from, and what the fixture makes of them."""

import pytest

from pytest_fitcheck import Workload
from pytest_fitcheck._core.units import parse_size


def test_the_closest_mark_wins_field_by_field(pytester):
    pytester.makepyfile("""
import pytest
pytestmark = pytest.mark.fits(batch_size=2, seq_len=2, grad_accum=2, new_tokens=2, gpus=2)

@pytest.mark.fits(seq_len=9, grad_accum=9, new_tokens=9, gpus=9)
class Base: pass

@pytest.mark.fits(seq_len=3, grad_accum=3, new_tokens=3)
class TestIt(Base):
    @pytest.mark.fits(grad_accum=4, new_tokens=4)
    @pytest.mark.parametrize("x", [pytest.param(0, marks=pytest.mark.fits(new_tokens=5))])
    def test_it(self, x, fit):
        found = fit.batch_size, fit.seq_len, fit.grad_accum, fit.new_tokens, fit.gpus
        assert found == (2, 3, 4, 5, 9)
""")
    pytester.runpytest("--strict-markers").assert_outcomes(passed=1)


def test_parameters_supply_fields(pytester):
    pytester.makepyfile("""
import pytest, torch

@pytest.mark.parametrize("model_name, dtype, seq_len", [("org/name", torch.half, 7)])
@pytest.mark.fits
def test_usual_names(model_name, dtype, seq_len, fit):
    assert (fit.model, fit.precision, fit.seq_len, fit.dtype) == ("org/name", "fp16", 7, dtype)

@pytest.mark.parametrize("dtype, batch_size", [(torch.int8, 3)])
@pytest.mark.fits(batch_size=5)
def test_not_these(dtype, batch_size, fit):
    assert (fit.precision, fit.batch_size, fit.seq_len) == (None, 5, 128)

@pytest.mark.parametrize("model, phase", [(object(), "train")])
@pytest.mark.fits(params={"mode": "phase", "model": None})
def test_by_hand(model, phase, fit):
    assert (fit.model, fit.mode) == (None, "train")
""")
    pytester.runpytest().assert_outcomes(passed=3)


def test_off_means_off(pytester, tiny):
    pytester.makeini("[pytest]\nfitcheck_memory = 1kB")
    pytester.makepyfile(f"""
import pytest

@pytest.mark.fits(nonsense=1)
def test_ignored(): pass

@pytest.mark.fits(model={tiny!r}, batch_size=10**6, device="cpu", memory="9TiB")
def test_as_requested(fit):
    assert (fit.batch_size, fit.seq_len, fit.precision, fit.healed) == (10**6, 128, "fp32", {{}})
    assert fit.device.type == "cpu"
    with pytest.raises(OSError):
        fit.load()  # the folder has no weights
    with pytest.raises(AttributeError, match="did you mean 'batch_size'"):
        fit.batchsize
""")
    result = pytester.runpytest()
    result.assert_outcomes(passed=2)
    assert "fitcheck:" not in result.stdout.str()


def test_a_healed_dtype_argument_stays_a_dtype(run, tiny):
    source = f"""
import pytest, torch

@pytest.mark.parametrize("dtype", [torch.bfloat16])
@pytest.mark.fits(model={tiny!r}, heal=["precision"])
def test_it(dtype):
    assert dtype is torch.float16
"""
    done = run("--fitcheck-target=t4", source=source)
    done.assert_outcomes(passed=1)
    assert done.case["reason"] == 'T4 emulates bf16; runs with precision="fp16"'


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("float16", "fp16"),
        ("BF16", "bf16"),
        ("torch.float32", "fp32"),
        ("16-mixed", "fp16-mixed"),
        ("bf16_mixed", "bf16-mixed"),
        ("8bit", "int8"),
        ("4bit", "nf4"),
    ],
)
def test_usual_spellings(spelling, name):
    assert Workload(precision=spelling).precision == name


def test_fields_imply_others():
    assert Workload(precision="qlora4bit") == Workload(precision="nf4", lora=True, mode="train")
    assert Workload(gpus=2).device == "gpu"
    assert len({Workload(lora={"r": 4}), Workload(lora={"r": 4})}) == 1


@pytest.mark.parametrize(
    ("text", "size"), [("2GiB", 2 << 30), ("1.5 gb", 15 * 10**8), ("1kB", 1000), (4096, 4096)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["12", "2G", "-1GiB", "0MB", "", "lots", True, "nan"])
def test_unclear_sizes_are_refused(text):
    with pytest.raises(ValueError, match="size"):
        parse_size(text)


def test_a_lone_function_or_class_is_the_model_and_a_bare_mark_still_marks(run, pytester):
    source = """
import pytest, torch

def build(width=3): return torch.nn.Linear(width, width)

class Net(torch.nn.Linear):
    def __init__(self): super().__init__(5, 5)

def step(model, batch, optimizer): pass

pytestmark = pytest.mark.fits(step=step)

@pytest.mark.fits(build)
def test_function(fit): assert fit.load().in_features == 3

@pytest.mark.fits(Net)
def test_class(fit): assert fit.load().in_features == 5

@pytest.mark.parametrize("model", [build])
@pytest.mark.fits
def test_bare(model): pass
"""
    done = run(source=source)
    done.assert_outcomes(passed=3)
    assert done.verdicts == ["fits"] * 3
    pytester.runpytest().assert_outcomes(passed=3)
