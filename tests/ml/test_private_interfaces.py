"""What the engine assumes of torch's private interfaces. A new torch release fails here first."""

import ast
import inspect
import logging
import re
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from pytest_fitcheck._core.patches import declarations
from pytest_fitcheck._core.project import PACKAGE
from pytest_fitcheck._ml import torch_compat as compat

aten = torch.ops.aten
HOME = Path(compat.__file__).parent


def test_every_private_interface_is_named_in_a_test():
    files = [Path(__file__), Path(__file__).parent.parent / "gpu" / "test_virtual_cards.py"]
    guarded = set(re.findall(r"compat\.(\w+)", "".join(path.read_text() for path in files)))
    modules = {path.stem for path in HOME.iterdir()}
    names = {name for name in vars(compat) if name[0] != "_"}
    assert names - modules - guarded == set()


def test_no_other_module_reaches_into_torch():
    found = []
    for path in set(PACKAGE.rglob("*.py")) - set(HOME.iterdir()):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom):
                text = ast.unparse(node)
                if re.match(
                    r"(from |import )?(torch|nn|aten|dist)\b[\w.]*(\.| import )_[^_]", text
                ):
                    found.append(f"{path.name}: {text}")
    assert found == []


def test_storages_views_and_schemas():
    base = torch.zeros(4)
    assert compat.storage_id(base[1:]) == compat.storage_id(base) != compat.storage_id(base + 1)
    assert compat.is_view(base[1:])
    assert not compat.is_view(base)
    assert compat.id_of_storage(base.untyped_storage()) == compat.storage_id(base)
    assert compat.has_storage(base)
    assert not compat.has_storage(base.to_sparse())
    assert torch.vmap(lambda row: row + compat.has_storage(row))(base).sum() == 0
    assert compat.schema(aten.add_.Tensor).arguments[0].alias_info.is_write
    assert compat.parse_to("cuda:1", torch.half) == (torch.device("cuda:1"), torch.half)
    assert compat.tree_leaves(compat.tree_map_only(int, str, {"a": [1, 2.0]})) == ["1", 2.0]


def test_writes_are_counted_and_a_losss_node_tells_its_reduction():
    tensor = torch.zeros(1, 2)
    assert compat.write_count(tensor) == 0
    assert compat.write_count(tensor.add_(1)) == 1
    scores, labels = tensor.requires_grad_(), torch.tensor([0])
    for options, expected in [
        ({}, True),
        ({"reduction": "sum"}, False),
        ({"weight": torch.ones(2)}, False),
    ]:
        loss = torch.nn.functional.cross_entropy(scores, labels, **options)
        assert compat.is_unweighted_mean(loss.grad_fn) == expected


def test_autograd_says_which_node_is_running():
    seen = []
    source = torch.ones(1, requires_grad=True)
    number = compat.next_node_number()
    result = source * 2
    result.grad_fn.register_prehook(
        lambda _: seen.append((compat.running_node_number(), compat.current_graph_task() >= 0))
    )
    result.backward()
    assert seen == [(number, True)]
    assert compat.running_node_number() == -1
    assert compat.current_graph_task() == -1


def test_a_spare_key_is_active_in_recomputation_and_inference_mode():
    calls = []

    def kernel(keys, *args):
        assert isinstance(keys, compat.DispatchKeys)
        calls.append(1)
        return compat.pass_on(aten.sin.default, compat.KERNEL_KEY, keys, *args)

    source = torch.ones(1, requires_grad=True)
    kernels = compat.kernels_at(compat.KERNEL_KEY, {aten.sin.default: kernel})
    with kernels, compat.key_active(compat.KERNEL_KEY):
        checkpoint(lambda x: x.sin().exp(), source, use_reentrant=False).backward()
        with torch.inference_mode():
            source.sin()
        with compat.key_excluded(compat.KERNEL_KEY):
            source.sin()
    source.sin()
    assert len(calls) == 3


def test_the_dispatcher_describes_its_operators():
    assert compat.decomposition(aten.linear.default)(torch.ones(2), torch.ones(3, 2)).sum() == 6
    assert compat.decomposition(aten.mm.default) is None
    assert aten.softmax.int in compat.operators_with_kernel("AutocastCUDA")
    assert {0, 1, 2} <= set(compat.sdpa_priority())


def test_modes_can_be_bypassed():
    seen = []

    class Mode(compat.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert isinstance(func, compat.Operator)
            seen.append(func)
            return func(*args, **(kwargs or {}))

    source = torch.ones(1)
    with Mode():
        source.sin()
        with compat.outside_modes():
            source.cos()
    assert seen == [aten.sin.default]


def test_both_spare_keys_can_be_switched():
    seen = []
    with compat.kernels_at(
        compat.AUTOCAST_KEY, {aten.cos.default: lambda *a: seen.append(1) or a[1]}
    ):
        for active in (True, False):
            compat.set_key(compat.AUTOCAST_KEY, active)
            torch.ones(1).cos()
    assert seen == [1]


def test_the_kernels_that_devices_choose_run_on_meta():
    heads = [torch.empty(1, 2, 8, 16, dtype=torch.half, device="meta")] * 3
    results = [
        compat.math_attention(*heads),
        compat.cpu_flash_attention(*heads),
        compat.flash_attention(*heads),
        compat.efficient_attention(*heads, None, True),
    ]
    assert {result[0].shape for result in results} == {heads[0].shape}
    for kernel in (compat.softmax_kernel, compat.log_softmax_kernel):
        assert kernel(heads[0], -1, True).dtype == torch.float32


def test_what_sharding_relies_on():
    assert {*compat.meta_sharding_patches(), *compat.GATHERING, *compat.REDUCING} < set(
        declarations()
    )
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=compat.fake_store())
    try:
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

        whole = distribute_tensor(torch.ones(4), init_device_mesh("cpu", (2,)), [Shard(0)])
        assert compat.local_part(whole).shape == (2,)
        assert not compat.has_storage(whole)
    finally:
        torch.distributed.destroy_process_group()


@pytest.fixture
def dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def test_a_compiled_module_is_told_apart_and_its_calls_are_seen(dynamo):
    layer, in_place, calls = torch.nn.ReLU(), torch.nn.ReLU(), []
    wrapped = torch.compile(layer, backend=compat.backend("aot_eager"))
    in_place.compile(backend="eager")
    assert compat.is_compiled(wrapped)
    assert compat.is_compiled(in_place)
    assert not compat.is_compiled(layer)
    assert compat.uncompiled(wrapped) is layer
    for module in (wrapped, in_place):
        compat.before_compiled_call(module, lambda args, kwargs: calls.append(len(args)))
        module(torch.ones(1))
    assert calls == [1, 1]


def test_graph_breaks_are_logged_and_recognised(dynamo):
    def branches(source):
        return source + 1 if source.sum() > 0 else source

    handler, messages = logging.Handler(), []
    handler.emit = lambda record: messages.append(record.getMessage())
    with pytest.raises(RuntimeError) as caught:
        torch.compile(branches, backend="eager", fullgraph=True)(torch.ones(1))
    assert compat.is_graph_break(caught.value)
    with compat.graph_breaks_to(handler):
        torch.compile(branches, backend="eager")(torch.ones(1))
    assert "Graph Break Reason:" in messages[0]


def test_a_backend_can_read_the_guards_on_a_dynamic_length(dynamo):
    guards: list[compat.LengthGuard] = []

    def backend(graph, inputs):
        guards.extend(compat.length_guards())
        return graph

    source = torch.ones(32)
    compat.mark_dynamic(source, 0)
    torch.compile(lambda x: x + 1 if len(x) > 16 else x, backend=backend)(source)
    [guard] = guards
    assert guard.text == "length > 16"
    assert guard.first_failure(range(32, 1, -1)) == 16


def test_code_still_compiles_under_a_mode(dynamo):
    seen, graphs = [], []

    class Mode(compat.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append((func, compat.shapes_only()))
            return func(*args, **(kwargs or {}))

    mode, source = Mode(), torch.ones(1)
    compat.never_compiled(mode)
    with mode:
        torch.compile(lambda x: x.sin(), backend=lambda g, _: graphs.append(g) or g)(source)
    assert len(graphs) == 1
    operator, shapes_only = seen[-1]
    assert operator is aten.sin.default
    assert not shapes_only


def test_fake_mode_is_noticed_and_takes_meta_literals():
    literal = torch.tensor([1.0], device="meta")
    with torch._subclasses.FakeTensorMode(), compat.meta_literals():
        assert compat.shapes_only()
        assert (literal + 1).shape == (1,)


def test_inductor_allocates_through_the_function_that_is_replaced():
    from torch._inductor.codegen import wrapper

    assert "._empty_strided_cpu" in Path(wrapper.__file__).read_text()
    seen = []

    class Mode(compat.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with compat.visible_allocations(), Mode():
        tensor = torch._C._dynamo.guards._empty_strided_cpu((2,), (1,), torch.half)
    assert tensor.nbytes == 4
    assert seen == [aten.empty_strided.default]


def test_the_public_reset_of_peaks_ends_in_a_patched_function():
    assert "_cuda_resetPeakMemoryStats" in inspect.getsource(torch.cuda.reset_peak_memory_stats)
    resets = [target.rpartition(".")[2] for target in compat.peak_resets("cuda")]
    assert ("_cuda_resetPeakMemoryStats" in resets) is bool(torch.version.cuda)


def test_what_the_virtual_gpu_relies_on_in_any_build():
    """gpu/test_virtual_cards.py guards those that need a card."""
    assert aten.copy_.default in compat.operators_for("CUDA")
    assert aten.mm.default in compat.operators_for("CPU")
    assert "_apply" in inspect.getsource(torch.nn.Module.cuda)
    assert compat.takes_numbers(aten.add.Tensor)
    assert not compat.takes_numbers(aten.mm.default)
    assert compat.with_out(aten.add.Tensor) is compat.unwrapped(aten.add.out)
    assert compat.with_out(aten.add_.Tensor) is None
    source = torch.arange(6.0).view(2, 3).t().requires_grad_()
    with compat.below_autograd(), compat.without_torch_function():
        assert not (source * 2).requires_grad
    assert compat.host_view(source, source.nbytes).equal(source)
    assert compat.card_view(source, torch.device("cpu")).equal(source)
    with compat.cuda_names_present():
        assert hasattr(torch._C, "_cuda_getCurrentRawStream")


def test_archives_of_checkpoints_can_be_wrapped(tmp_path):
    seen = []

    def noting(archive):
        seen.append(type(archive).__name__)
        return archive

    with mock.patch.dict(vars(torch.serialization)):
        compat.intercept_checkpoints(noting, noting)
        torch.save(torch.ones(3), tmp_path / "saved")
        assert torch.load(tmp_path / "saved", mmap=True).tolist() == [1, 1, 1]
    assert seen == ["PyTorchFileWriter", "PyTorchFileReader"]


def test_what_spreading_a_model_relies_on(tmp_path):
    if function := compat.transformers_device_map():
        expected = ["model", "device_map", "max_memory", "hf_quantizer"]
        assert list(inspect.signature(function).parameters) == expected

    timeouts, errors, dist = [], [], torch.distributed
    with mock.patch.dict(vars(dist.distributed_c10d)):
        compat.on_group_timeout(timeouts.append)
        options = {"rank": 0, "world_size": 1, "timeout": timedelta(seconds=7)}
        dist.init_process_group("fake", store=compat.fake_store(), **options)
        dist.destroy_process_group()
    assert timeouts == [7]

    spawn = sys.modules["torch.multiprocessing.spawn"]
    with mock.patch.dict(vars(spawn), _prctl_pr_set_pdeathsig=lambda signal: None):
        compat.on_spawned_error(lambda error, index: errors.append((type(error), index)))
        with pytest.raises(SystemExit):
            spawn._wrap({}.pop, 3, (), tmp_path / "error")
    assert errors == [(KeyError, 3)]


def test_a_gradients_calls_have_the_number_of_their_forward_node():
    seen, weight = [], torch.ones(2, requires_grad=True)
    result = weight.exp()
    made = compat.graph_node()
    result.grad_fn.register_prehook(
        lambda _: seen.append((compat.is_in_backward(), compat.graph_node()))
    )
    result.sum().backward()
    assert (seen, compat.is_in_backward()) == ([(True, made)], False)


def test_a_host_tensor_shares_the_bytes_at_an_address():
    base = torch.arange(4, dtype=torch.int32)
    compat.host_tensor(base.data_ptr(), base.nbytes, base.dtype, (2,), (2,)).fill_(7)
    assert base.tolist() == [7, 1, 7, 3]


def test_kernels_are_registered_once_torch_is_imported():
    called = []
    compat.once_kernels_are_registered(lambda: called.append(True))
    assert called == [True]
