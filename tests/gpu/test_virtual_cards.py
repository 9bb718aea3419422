"""What torch and its libraries do on virtual cards. ``tox`` runs these on two."""

import ctypes
import math
import os
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from pytest_fitcheck._core.device import VIRTUAL_GPU_VARIABLE, on_virtual_cards
from pytest_fitcheck._core.units import MIB
from pytest_fitcheck._ml import torch_compat as compat

if not on_virtual_cards():
    pytest.skip("needs python -m pytest_fitcheck run", allow_module_level=True)

from pytest_fitcheck._core.findings import read_findings
from pytest_fitcheck._virtual import bounds, runtime
from pytest_fitcheck._virtual.values import state_of


def real(tensor):
    return state_of(tensor) >= runtime.INEXACT


def unknown(*shape):
    """A small tensor that hangs on a large one."""
    return torch.randn(1 << 20, device="cuda").sum().expand(shape).contiguous()


@pytest.fixture
def findings():
    """Returns what has been logged since the test began."""
    folder = Path(os.environ[VIRTUAL_GPU_VARIABLE])
    start = (folder / "findings").stat().st_size
    runtime.forget_findings()
    return lambda: read_findings(folder, start)


def set_column(x):
    result = torch.empty_like(x)
    for column in range(x.shape[1]):
        result[:, column] = x[:, -column]
    return result


OPERATIONS = [
    lambda x: x[x > 0].view(-1, 1),
    lambda x: x.t().cumsum(0),
    lambda x: x.masked_fill(x < 0, 2) * 0.5,
    lambda x: x.add_(1).mul_(2),
    lambda x: x.index_put_((torch.zeros(2, dtype=torch.long),), x[:1] + 1, accumulate=True),
    lambda x: x.unique().view(1, -1),
    lambda x: x.unique(dim=0),
    lambda x: x.sort(descending=True).values,
    lambda x: torch.cat([x, 2 ** x.clamp(-3, 3)]),
    lambda x: x.nonzero().float(),
    lambda x: (x @ x.t()).clamp(-9, 9).round(),
    lambda x: x.repeat_interleave((x[:, 0] > 0) + 1, dim=0),
    lambda x: x.clone().cpu().to(x.device),
    set_column,
]


@given(
    st.lists(st.lists(st.integers(-3, 3), min_size=3, max_size=3), min_size=1, max_size=4),
    st.lists(st.sampled_from(OPERATIONS), max_size=5),
)
def test_small_tensors_hold_what_the_cpu_computes(rows, operations):
    expected = torch.tensor(rows, dtype=torch.float)
    found = expected.cuda()
    for operation in operations:
        if not expected.numel():
            break
        expected, found = operation(expected.clone()), operation(found.clone())
    assert real(found)
    torch.testing.assert_close(found.cpu(), expected)


def test_a_view_with_gaps_reaches_the_host_whole():
    source = torch.arange(24.0).view(4, 6)
    assert source.cuda()[:, 1:5:2].cpu().equal(source[:, 1:5:2])


def test_a_small_model_gives_the_cpus_logits():
    from architectures import small_config
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_config(small_config("llama")).eval()
    ids, mask = torch.arange(4, 20).view(2, 8), torch.tensor([[1] * 8, [1] * 5 + [0] * 3])
    expected = model(ids, attention_mask=mask).logits
    found = model.cuda()(ids.cuda(), attention_mask=mask.cuda()).logits
    assert real(found)
    torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=1e-4)


def test_what_hangs_on_a_large_tensor_is_not_real_and_a_read_is_named(findings):
    known = torch.ones(4, device="cuda")
    assert (known + 1).sum().item() == 8
    assert findings().assumed == ()
    known[1:2] = unknown(1)
    assert real(known[2:])
    assert not real(known)
    assert not real(known.sum() * 2)
    line = sys._getframe().f_lineno + 1
    known.tolist()
    assert findings().assumed == (f"{__file__}:{line}",)


def test_a_new_tensor_does_not_inherit_a_freed_ones_values():
    address = torch.ones(100, device="cuda").data_ptr()
    fresh = torch.empty(100, device="cuda")
    assert fresh.data_ptr() == address
    assert not real(fresh)


def test_unknown_numbers_are_taken_to_be_healthy():
    large = torch.nn.init.trunc_normal_(torch.empty(1024, 1024, device="cuda"))
    assert large.isfinite().all()
    assert not large.isnan().any()
    assert not large.sum().isinf()
    assert large.topk(2).indices.flatten().bincount().sum() == 2048


def test_a_scaler_takes_its_step():
    layer, scaler = torch.nn.Linear(1024, 1024).cuda(), torch.amp.GradScaler()
    optimizer = torch.optim.AdamW(layer.parameters())
    scaler.scale(layer(torch.ones(1024, device="cuda")).sum()).backward()
    scaler.step(optimizer)
    assert len(optimizer.state) == 2


def test_a_loop_on_unknown_values_ends():
    error, turns = unknown(1), 0
    while error * 2 > 0.5:
        turns += 1
    assert turns > 0


def test_random_numbers_follow_the_cards_generator_alone():
    torch.manual_seed(1)
    state = torch.get_rng_state()
    first, second = (torch.rand(8, device="cuda").tolist() for _ in range(2))
    assert torch.get_rng_state().equal(state)
    torch.cuda.manual_seed(1)
    assert first == torch.rand(8, device="cuda").tolist() != second


TRAINING = """
import itertools
import torch
from torch import nn
from pytest_fitcheck._ml import torch_compat as compat

compat.record_allocations(torch.cuda, 100_000)
for width in (16, 1024):
    layers = [nn.TransformerEncoderLayer(width, 2, width, batch_first=True) for _ in range(2)]
    model = nn.Sequential(nn.Embedding(50, width), *layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        with torch.autocast("cuda"):
            output = model(torch.randint(50, (4, 96), device="cuda"))
        (output.square().mean() + output.gather(2, output.argmax(2, True)).sum()).backward()
        optimizer.step()
events = [(action, size) for action, _, size, *_ in compat.allocator_histories(torch.cuda)[0]]
# Tensors that are freed together, with no allocation between them, may go in any order.
for freed, run in itertools.groupby(events, lambda event: event[0].startswith("free")):
    print(sorted(run) if freed else list(run))
print(compat.allocations_so_far(torch.cuda))
"""


def test_computing_values_changes_no_allocation():
    command = [sys.executable, "-c", TRAINING]
    bare = subprocess.check_output(command, env=os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    assert int(bare.split()[-1]) > 500
    assert subprocess.check_output(command) == bare


def test_running_out_is_torchs_own_error():
    total = torch.cuda.get_device_properties(0).total_memory
    with pytest.raises(torch.OutOfMemoryError, match="this process has"):
        torch.empty(total, dtype=torch.uint8, device="cuda")
    assert torch.ones(2, device="cuda").sum() == 2


def test_streams_events_pinned_memory_and_a_second_card():
    side, pinned = torch.cuda.Stream(priority=-1), torch.arange(4).pin_memory()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for stream in (torch.cuda.current_stream(), side):
        with torch.cuda.stream(stream):
            torch.empty(64 * MIB, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_reserved() - before == 128 * MIB  # streams share no block
    with torch.cuda.stream(side):
        moved = pinned.to("cuda:1", non_blocking=True).to("cuda:0")
    event = side.record_event()
    torch.cuda.current_stream().wait_event(event)
    assert event.query()
    assert side.priority == -1
    assert pinned.is_pinned()
    assert not torch.arange(4).is_pinned()
    assert moved.tolist() == [0, 1, 2, 3]


def test_expandable_segments_grow_and_run_out():
    source = """
import pytest, torch
free = torch.cuda.mem_get_info()[0]
held = [torch.empty(30 << 20, dtype=torch.uint8, device="cuda") for _ in range(10)]
assert [s["is_expandable"] for s in torch.cuda.memory_snapshot()] == [True]
assert free - torch.cuda.mem_get_info()[0] == torch.cuda.memory_reserved() == 300 << 20
with pytest.raises(torch.OutOfMemoryError):
    torch.empty(free, dtype=torch.uint8, device="cuda")
del held
torch.cuda.empty_cache()
assert torch.cuda.mem_get_info()[0] == free
assert torch.arange(3, device="cuda").sum() == 3
"""
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    assert subprocess.run([sys.executable, "-c", source], env=environment).returncode == 0


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"bidirectional": True, "proj_size": 4}])
@pytest.mark.parametrize("layer", [torch.nn.LSTM, torch.nn.GRU])
def test_a_recurrent_layer_keeps_its_weights_and_asks_for_no_more(layer, options):
    options = {key: v for key, v in options.items() if layer is torch.nn.LSTM or key != "proj_size"}
    model = layer(8, 16, 2, **options)
    expected = [weight.clone() for weight in model.parameters()]
    model.cuda()
    torch.testing.assert_close([weight.cpu() for weight in model.parameters()], expected)
    biased = layer(8, 16, 2, **options | {"bias": True})  # torch always asks cuDNN for biases
    size = sum(weight.nbytes for weight in biased.parameters())
    assert model.weight_ih_l0.untyped_storage().nbytes() == size
    model(torch.ones(5, 3, 8, device="cuda"))[0].sum().backward()


def test_what_is_lacking_is_named(findings):
    pynvml.nvmlInit()
    with pytest.raises(pynvml.NVMLError):
        pynvml.nvmlDeviceGetFanSpeed(pynvml.nvmlDeviceGetHandleByIndex(0))
    assert ctypes.CDLL(None).cudaMallocArray() == ctypes.CDLL(None).cudaGetLastError() == 801
    assert findings().lacking == ("nvmlDeviceGetFanSpeed", "cudaMallocArray")


@pytest.mark.parametrize(("layer", "reserve"), [(torch.nn.LSTM, 736e6), (torch.nn.GRU, 864e6)])
def test_a_recurrent_layer_reserves_what_cudnn_did_in_pytorch_issue_2895(layer, reserve):
    model, source = layer(320, 320, 4).cuda(), torch.ones(500, 50, 320, device="cuda")
    before = torch.cuda.memory_allocated()
    output = model(source)[0]
    assert torch.cuda.memory_allocated() - before - output.nbytes == pytest.approx(reserve, 0.01)


def attention_gradient(x):
    x = x.view(1, 2, 4, 8).requires_grad_()
    output = functional.scaled_dot_product_attention(x, x * 2, x + 1, is_causal=True)
    return torch.autograd.grad(output.square().sum(), x)[0]


def recurrent(x):
    torch.manual_seed(0)
    return torch.nn.LSTM(8, 4, 2, bidirectional=True).to(x.device)(x.view(4, 2, 8))[0]


@pytest.mark.parametrize(
    "operation",
    [
        attention_gradient,
        recurrent,
        lambda x: functional.conv2d(x.view(1, 4, 4, 4), x[:16].view(4, 1, 2, 2), groups=4),
        lambda x: functional.grid_sample(
            x.view(1, 4, 4, 4), x.view(1, 4, 8, 2), align_corners=True
        ),
        lambda x: x.repeat(100).mode().values,
        lambda x: torch.linalg.eigvals(x.view(8, 8)).abs().sort().values,
    ],
)
def test_operators_that_only_cuda_has_give_the_cpus_values(operation):
    source = torch.linspace(-1, 1, 64).sin().roll(5) ** 3
    found = operation(source.cuda())
    assert real(found)
    torch.testing.assert_close(found.cpu(), operation(source), atol=1e-4, rtol=1e-3)


def test_a_graph_keeps_its_pool_and_its_replay_leaves_no_stale_values():
    graph, source = torch.cuda.CUDAGraph(), torch.ones(4, device="cuda")
    with torch.cuda.graph(graph):
        result = source * 2
        address = torch.empty(64 * MIB, dtype=torch.uint8, device="cuda").data_ptr()
    result.zero_()
    graph.replay()
    assert (real(source), real(result)) == (True, False)
    assert torch.empty(64 * MIB, dtype=torch.uint8, device="cuda").data_ptr() != address


def test_readings_and_peers_are_answered_and_named(findings):
    assert torch.cuda.utilization() + torch.cuda.temperature() + torch.cuda.power_draw() > 0
    assert torch.cuda.memory_usage() < torch.cuda.clock_rate()
    assert findings().timed
    assert torch.cuda.can_device_access_peer(0, 1)
    assert findings().assumed == ("whether two cards can access each other",)


@pytest.mark.parametrize(
    ("shape", "status"),
    [
        ((1, 65535, 1, 1024, 1, 1, 0), 0),
        ((1, 70000, 1, 32, 1, 1, 0), 1),
        ((1, 1, 1, 64, 32, 1, 0), 1),
        ((1, 1, 1, 32, 1, 1, MIB), 1),
    ],
)
def test_a_launch_past_the_cards_limits_is_refused(shape, status):
    library = ctypes.CDLL(None)
    assert library.cuLaunchKernel(None, *shape, None, None) == status
    library.cudaGetLastError()


def test_nccl_refuses_two_ranks_on_one_card():
    made, library = (ctypes.c_void_p * 2)(), ctypes.CDLL(None)
    assert library.ncclCommInitAll(made, 2, (ctypes.c_int * 2)(0, 0)) == 5


COUNTING = [
    lambda x: x.sum(0, keepdim=True),
    lambda x: x.cumsum(1),
    lambda x: x * -3 + 2,
    lambda x: x - x.flip(0),
    lambda x: x.clamp(-2, 5),
    lambda x: x % 7,
    lambda x: x // 2,
    lambda x: (x > 0).long(),
    lambda x: x.argmax(1, keepdim=True),
    lambda x: x.sort(0).indices,
    lambda x: x.amax(1, keepdim=True),
    lambda x: torch.cat([x, x * x]),
    lambda x: torch.where(x >= 1, x, 9),
    lambda x: x.clone().t()[:1].add_(4).t(),
]


@given(st.integers(0, 99), st.lists(st.sampled_from(COUNTING), max_size=4))
def test_true_values_lie_within_the_bounds_of_hidden_ones(seed, operations):
    true = (torch.rand(5, 3, generator=torch.Generator().manual_seed(seed)) > 0.5).long()
    hidden = (unknown(5, 3) > 0.5).long()
    for operation in operations:
        true, hidden = operation(true), operation(hidden)
    low, high = bounds.of(hidden) or (-math.inf, math.inf)
    assert low <= true.min() <= true.max() <= high


def test_the_profiler_and_kernels_that_compile_at_first_use_lack_nothing(findings):
    with torch.profiler.profile() as profile:
        torch.ones(2, device="cuda").lgamma()
    assert "aten::lgamma" in [event.name for event in profile.events()]
    assert findings().lacking == ()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_triton_kernel_makes_its_tensors_doubtful_and_no_others():
    import triton
    import triton.language as tl

    @triton.jit
    def double(pointer):
        tl.store(pointer, tl.load(pointer) * 2)

    given, other = torch.ones(4, device="cuda"), torch.ones(4, device="cuda")
    double[(1,)](given)
    assert not real(given)
    assert real(other)


def test_bitsandbytes_quantizes_and_its_results_are_not_real():
    import bitsandbytes as bnb

    layer = bnb.nn.Linear4bit(256, 256).cuda()
    assert layer.weight.nbytes == 256 * 256 // 2
    assert not real(layer(torch.ones(2, 256, device="cuda")))


def test_torchvisions_operators_have_values():
    ops = pytest.importorskip("torchvision.ops")
    boxes = torch.tensor([[0, 0, 9, 9], [0, 0, 9, 8], [20, 20, 30, 30]], device="cuda").float()
    assert ops.nms(boxes, torch.tensor([0.5, 0.9, 0.1], device="cuda"), 0.5).tolist() == [1, 2]


def test_a_collective_of_one_rank_keeps_its_values(tmp_path):
    from torch import distributed

    store = (tmp_path / "store").as_uri()
    distributed.init_process_group("nccl", init_method=store, rank=0, world_size=1)
    try:
        gathered = torch.empty(2, device="cuda")
        distributed.all_gather([gathered], torch.full((2,), 3.0, device="cuda"))
    finally:
        distributed.destroy_process_group()
    assert real(gathered)
    assert gathered.tolist() == [3, 3]


def test_the_private_interfaces_that_need_a_card():
    assert 80 in compat.built_capabilities()
    threads = torch.get_num_threads()
    assert compat.in_one_thread(torch.get_num_threads) == 1
    assert torch.get_num_threads() == threads
    calls = []

    def wrap(kernel):
        def run(keys, source):
            calls.append(source.shape)
            return kernel(keys, source)

        compat.hide_from_dynamo(run)
        return run

    compat.override_kernel(torch.ops.aten.erfc.default, "CUDA", wrap)
    torch.ones(3, device="cuda").erfc()
    assert calls == [(3,)]
    compat.once_cuda_starts(lambda: calls.append(compat.exchange_card(1)))
    assert (calls[-1], compat.exchange_card(0)) == (0, 1)
    compat.drop_blas_workspaces(torch.cuda)
    before = torch.cuda.memory_allocated()
    functional.linear(*torch.ones(2, 4, 4, device="cuda"))
    assert torch.cuda.memory_allocated() > before
    compat.drop_blas_workspaces(torch.cuda)
    assert torch.cuda.memory_allocated() == before


def test_the_allocators_counters_and_its_refusals():
    refusals = []
    compat.on_out_of_memory(lambda: refusals.append(None))
    before = compat.allocator_counters(0, reset=True)
    torch.empty(MIB, dtype=torch.uint8, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 40, device="cuda")
    after = compat.allocator_counters(0)
    assert after.peak_allocated - before.allocated == MIB
    assert (after.allocations - before.allocations, after.refusals - before.refusals) == (1, 1)
    assert refusals == [None]


def test_operators_whose_kernels_are_in_python_or_shared_keep_their_values():
    called = []
    compat.once_kernels_are_registered(lambda: called.append(True))
    assert called
    column, steps = torch.arange(3.0, device="cuda").view(1, 3, 1), torch.arange(3, device="cuda")
    assert (column @ column.mT)[0, 2].tolist() == [0, 2, 4]  # as in rotary embeddings
    assert torch.ldexp(column.flatten(), steps).tolist() == [0, 2, 8]
    assert (torch.searchsorted(steps, 1.5).item(), torch.bucketize(1, steps).item()) == (2, 1)
    halves = column[0].half()
    assert torch.mm(halves.T, halves, out_dtype=torch.float32).item() == 5


def test_a_fork_can_use_the_cards():
    assert compat.can_use_cuda_in_forks()
    torch.ones(2, device="cuda")
    compat.stop_threads()
    if not (child := os.fork()):
        status = 1
        try:
            compat.use_cuda_in_this_fork()
            status = int(torch.ones(3, device="cuda").sum())
        finally:
            os._exit(status)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3


def test_reads_of_a_cards_properties_are_seen():
    read = []
    compat.watch_device_properties(read.append)
    assert torch.cuda.get_device_properties(0).major == 8
    assert "major" in read


@pytest.mark.skipif(torch.__version__ < "2.10", reason="allocations have no labels")
def test_a_label_reaches_the_snapshot():
    torch.cuda.memory._record_memory_history(context=None)
    compat.label_allocations("here")
    torch.empty(MIB, device="cuda")
    compat.label_allocations("")
    events = compat.allocator_snapshot(torch.cuda, list)["device_traces"][0]
    torch.cuda.memory._record_memory_history(None)
    assert list("here") in [each["frames"] for each in events]


def test_torch_tells_the_kernel_of_an_attention():
    query = torch.ones(1, 2, 8, 8, device="cuda", dtype=torch.float64)
    assert compat.choose_attention(query, query, query) == 0


@pytest.mark.parametrize("shape", [(4, 4), (4, 4, 2)])
def test_a_sparse_tensor_is_coalesced_as_on_the_cpu(shape):
    indices, values = torch.tensor([[3, 1, 1, 0], [2, 0, 0, 1]]), torch.rand(4, *shape[2:])
    wanted = torch.sparse_coo_tensor(indices, values, shape).coalesce()
    found = torch.sparse_coo_tensor(indices.cuda(), values.cuda(), shape).coalesce()
    assert found.indices().tolist() == wanted.indices().tolist()
    torch.testing.assert_close(found.values().cpu(), wanted.values())
