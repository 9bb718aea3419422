"""NCCL on virtual cards gives small tensors the values that gloo does."""

import subprocess
import sys

from support import on_cards, virtual_gpu

pytestmark = virtual_gpu

SCRIPT = """
import datetime, sys
import pytest, torch, torch.distributed as dist

def results(rank, device, group):
    found = []
    for dtype in (torch.float, torch.half, torch.bfloat16, torch.double, torch.long, torch.uint8):
        own = (torch.arange(6) * (rank + 1) + rank).to(device, dtype)
        for op in (dist.ReduceOp.SUM, dist.ReduceOp.MIN, dist.ReduceOp.MAX):
            found.append(own.clone())
            dist.all_reduce(found[-1], op, group)
        found += [own.clone(), own.new_zeros(18), own.new_zeros(2), own.new_zeros(3 * (rank + 1))]
        dist.broadcast(found[-4], 2, group)
        dist.all_gather_into_tensor(found[-3], own, group)
        dist.reduce_scatter_tensor(found[-2], own, group=group)
        dist.all_to_all_single(found[-1], own, [rank + 1] * 3, [1, 2, 3], group)
    return [each.cpu() for each in found]

def main(rank, store):
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", init_method=store, rank=rank, world_size=3)
    on_cpus = results(rank, "cpu", dist.new_group(backend="gloo"))
    torch.testing.assert_close(results(rank, "cuda", None), on_cpus)

    objects, sent = [None] * 3, [{"from": rank}]
    dist.all_gather_object(objects, "x" * rank * 50)
    dist.broadcast_object_list(sent, 1)
    assert (objects, sent) == (["", "x" * 50, "x" * 100], [{"from": 1}])

    pair, value = dist.new_group([0, 2]), torch.tensor([rank], device="cuda")
    if rank != 1:
        (dist.send if rank else dist.recv)(value, 2 - rank)
        dist.all_reduce(value, group=pair)
        assert value.item() == 4

    dist.barrier()
    if rank:
        with pytest.raises(RuntimeError, match="waited for rank 0 .* has ended"):
            dist.all_reduce(value)
    print("rank", rank, "is done", flush=True)

if __name__ == "__main__":
    torch.multiprocessing.spawn(main, [sys.argv[1]], nprocs=3)
"""


def test_collectives_give_real_values_and_notice_a_rank_that_left(pytester):
    script, store = pytester.makepyfile(SCRIPT), (pytester.path / "store").as_uri()
    command = on_cards("3xl4", sys.executable, script, store)
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout.count("is done") == 3, done.stderr
    assert "fitcheck: rank 1 waited for rank 0 in ncclAllReduce" in done.stderr
    assert "not real" not in done.stderr
