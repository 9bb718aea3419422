"""CUDA's kernels as the simulator mirrors them. Sizes are worked out by hand from the sources."""

import contextlib

import pytest
import torch
from architectures import wide_config
from support import DEVICES, older, peak, simulate
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from pytest_fitcheck import Workload
from pytest_fitcheck._core.units import MIB
from pytest_fitcheck._worker.simulator.simulated import simulating
from pytest_fitcheck._worker.simulator.tracer import Tracer

HALF, BF16, FP32 = torch.float16, torch.bfloat16, torch.float32
GROUPED = "math" if older("torch", "2.14") else "efficient"


@contextlib.contextmanager
def on(card):
    tracer = Tracer(DEVICES[card])
    with simulating(tracer), tracer:
        yield tracer


def mebi(dtype=FP32, **options):
    """2**20 elements."""
    return torch.empty(1024, 1024, dtype=dtype, device="cuda", **options)


def allocated_by(tracer, work):
    """The sizes in MiB of what ``work`` allocates, in order."""
    before = set(tracer.trace.events)
    work()
    new = dict.fromkeys(event for event in tracer.trace.events if event not in before)
    return [event.size / MIB for event in new if event.size >= MIB]


@pytest.mark.parametrize(
    ("card", "dtype", "options", "backend"),
    [
        ("a100-80gb", BF16, {}, "flash"),
        ("a100-80gb", BF16, {"grouped": True}, "flash"),
        ("a100-80gb", BF16, {"mask": True}, "efficient"),
        ("a100-80gb", FP32, {}, "efficient"),
        ("a100-80gb", FP32, {"grouped": True}, GROUPED),
        ("a100-80gb", BF16, {"width": 512}, "efficient"),
        ("a100-80gb", BF16, {"only": SDPBackend.MATH}, "math"),
        ("l4", BF16, {"width": 208}, "efficient"),
        ("h100", BF16, {"mask": True}, "efficient" if older("torch", "2.10") else "cudnn"),
        ("t4", HALF, {}, "efficient"),
        ("t4", HALF, {"grouped": True}, GROUPED),
        ("mi300x", FP32, {"grouped": True}, "math"),
        ("t4", BF16, {}, "math"),
        ("cpu", FP32, {}, "flash"),
    ],
)
def test_the_attention_backend(card, dtype, options, backend):
    def heads(count):
        shape = (1, count, 64, options.get("width", 64))
        return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)

    only = sdpa_kernel(options["only"]) if "only" in options else contextlib.nullcontext()
    with on(card) as tracer, only:
        mask = torch.ones(64, 64, dtype=torch.bool, device="meta") if "mask" in options else None
        key = heads(2 if "grouped" in options else 4)
        output = functional.scaled_dot_product_attention(heads(4), key, key, mask, enable_gqa=True)
        output.sum().backward()
    assert list(tracer.choices.values()) == [backend]


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize(
    ("work", "dtype", "sizes"),
    [
        (lambda x: functional.dropout(x, 0.1), FP32, [1, 4]),
        (lambda x: x.softmax(-1, dtype=FP32), HALF, [4]),
        (lambda x: x.softmax(-1, dtype=FP32), BF16, [4, 4]),
        (lambda x: functional.rms_norm(x, [1024]), BF16, [2]),
    ],
)
def test_forward_kernels(context, work, dtype, sizes):
    with on("a100-80gb") as tracer, context():
        source = mebi(dtype)
        assert sorted(allocated_by(tracer, lambda: work(source))) == sizes


def test_softmax_backward_makes_a_temporary_and_an_fp16_gradient():
    with on("t4") as tracer:
        output, gradient = mebi(HALF, requires_grad=True).softmax(-1, dtype=FP32), mebi()
        assert allocated_by(tracer, lambda: output.backward(gradient)) == [2, 4]


@pytest.mark.parametrize("name", ["cuda", "meta"])
def test_autocast_casts_a_weight_once_and_holds_in_recomputation(name):
    seen = []

    def block(source):
        output = functional.linear(functional.linear(source, weight), weight)
        seen.append((output.dtype, output.softmax(-1).dtype, output.pow(2).dtype))
        return output.sin()

    with on("a100-80gb") as tracer:
        weight, source = mebi(requires_grad=True), mebi(BF16)
        with torch.autocast(name, dtype=BF16):
            assert allocated_by(tracer, lambda: functional.linear(source, weight)) == [2, 2]
            assert allocated_by(tracer, lambda: functional.linear(source, weight)) == [2]
            output = checkpoint(block, source, use_reentrant=False)
        output.sum().backward()
        assert functional.linear(mebi(), weight).dtype == FP32
    assert seen == [(BF16, FP32, FP32)] * 2


def square():
    return torch.nn.Sequential(*(torch.nn.Linear(1024, 1024, bias=False) for _ in range(8)))


def one_row(workload, device):
    return {"input": torch.ones(workload.batch_size, 1024, device=device)}


@pytest.mark.parametrize(
    ("optimizer", "copies"), [("adamw", 5), ("adamw_fused", 4), ("adamw_8bit", 2.51), ("sgd", 2)]
)
def test_optimizers_hold_so_many_copies_of_the_weights(optimizer, copies):
    result = simulate(Workload(square, inputs=one_row, mode="train", optimizer=optimizer), "t4")
    assert peak(result) - 2 * 8_519_680 == pytest.approx(copies * 32 * MIB, rel=0.02)


@pytest.mark.parametrize(("rows", "dequantized"), [(4, False), (2048, True)])
@pytest.mark.skipif(older("bitsandbytes", "0.50"), reason="it dequantizes in plain sight")
def test_a_4_bit_product_dequantizes_for_many_rows(rows, dequantized):
    fields = {"precision": "nf4", "compute_dtype": "fp32", "batch_size": rows}
    memory = simulate(Workload(square, inputs=one_row, **fields)).memory
    assert memory.breakdown["weights"] == pytest.approx(8 * (1 / 2 + 4 / 64) * MIB, rel=0.01)
    assert (memory.breakdown["temporaries"] >= 4 * MIB + 8_519_680) is dequantized


def test_flash_attention_needs_no_package_and_keeps_no_scores(tiny):
    workload = Workload(tiny, mode="train", precision="bf16", seq_len=2048)
    flash = simulate(workload.replace(attention="flash_attention_2"))
    if not older("transformers", "5"):  # before, SDPA gets a mask whenever there is no cache
        assert peak(flash) == pytest.approx(peak(simulate(workload)), rel=0.01)
    assert peak(flash) < peak(simulate(workload.replace(attention="eager"))) / 2


@pytest.mark.parametrize("flag", ["_is_torch_mps_available", "_is_torch_xpu_available"])
def test_the_hosts_own_accelerator_changes_nothing(monkeypatch, flag):
    from transformers import masking_utils
    from transformers.integrations import sdpa_attention

    workload = Workload(wide_config("mistral"), precision="bf16", mode="train", seq_len=2048)
    on_linux = peak(simulate(workload, "l4"))
    for module in (sdpa_attention, masking_utils):
        monkeypatch.setattr(module, flag, True, raising=False)
    assert peak(simulate(workload, "l4")) == on_linux
