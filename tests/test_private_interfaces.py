"""What the engine assumes of torch's private interfaces. A new torch release fails here first."""

import torch
from torch.utils.checkpoint import checkpoint

from pytest_fitcheck._engine import private

aten = torch.ops.aten


def test_storages_views_and_schemas():
    base = torch.zeros(4)
    assert private.storage_id(base[1:]) == private.storage_id(base) != private.storage_id(base + 1)
    assert (private.is_view(base[1:]), private.is_view(base)) == (True, False)
    assert private.has_storage(base)
    assert not private.has_storage(base.to_sparse())
    assert torch.vmap(lambda row: row + private.has_storage(row))(base).sum() == 0
    assert private.schema(aten.add_.Tensor).arguments[0].alias_info.is_write
    assert private.parse_to("cuda:1", torch.half) == (torch.device("cuda:1"), torch.half)
    assert private.tree_leaves(private.tree_map_only(int, str, {"a": [1, 2.0]})) == ["1", 2.0]


def test_autograd_says_which_node_is_running():
    seen = []
    source = torch.ones(1, requires_grad=True)
    number = private.next_node_number()
    result = source * 2
    result.grad_fn.register_prehook(
        lambda _: seen.append((private.running_node_number(), private.current_graph_task() >= 0))
    )
    result.backward()
    assert seen == [(number, True)]
    assert (private.running_node_number(), private.current_graph_task()) == (-1, -1)


def test_a_spare_key_is_active_in_recomputation_and_inference_mode():
    calls = []

    def kernel(keys, *args):
        calls.append(1)
        return private.pass_on(aten.sin.default, private.KERNEL_KEY, keys, *args)

    source = torch.ones(1, requires_grad=True)
    kernels = private.kernels_at(private.KERNEL_KEY, {aten.sin.default: kernel})
    with kernels, private.key_active(private.KERNEL_KEY):
        checkpoint(lambda x: x.sin().exp(), source, use_reentrant=False).backward()
        with torch.inference_mode():
            source.sin()
        with private.key_excluded(private.KERNEL_KEY):
            source.sin()
    source.sin()
    assert len(calls) == 3


def test_the_dispatcher_describes_its_operators():
    assert private.decomposition(aten.linear.default)(torch.ones(2), torch.ones(3, 2)).sum() == 6
    assert private.decomposition(aten.mm.default) is None
    assert aten.softmax.int in private.operators_with_kernel("AutocastCUDA")
    assert {0, 1, 2} <= set(private.sdpa_priority())


def test_modes_can_be_bypassed():
    seen = []

    class Mode(private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    source = torch.ones(1)
    with Mode():
        source.sin()
        with private.outside_modes():
            source.cos()
    assert seen == [aten.sin.default]


def test_what_sharding_and_compiling_rely_on():
    assert all(hasattr(owner, name) for owner, name, _ in private.meta_sharding_patches())
    assert private.fake_store() is not None
    layer = torch.nn.ReLU()
    compiled = torch.compile(layer)
    assert (private.is_compiled(compiled), private.is_compiled(layer)) == (True, False)
    assert private.uncompiled(compiled) is layer
    assert callable(private.backend("aot_eager"))
    assert not private.shapes_only()


def test_the_patched_functions_exist():
    assert all("cuda" in getattr(owner, name)() for owner, name in private.FOREACH_DEVICE_LISTS)
    assert callable(getattr(*private.CUDA_INITIALISER))
