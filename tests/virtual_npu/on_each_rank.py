"""What test_hccl.py runs under torchrun. Rank r uses card r."""

import os

import pytest
import torch
import torch.distributed as dist
import torch_npu

import npu_ops
from npu_ops import distributed, testing


def card(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).npu()


def reductions(rank):
    expected = {"SUM": [3, 6], "MAX": [2, 4], "MIN": [1, 2], "PRODUCT": [2, 8], "AVG": [1.5, 3]}
    for name, values in expected.items():
        for dtype in (torch.float32, torch.float16):
            x = card(rank + 1, 2 * rank + 2, dtype=dtype)
            dist.all_reduce(x, getattr(dist.ReduceOp, name))
            assert x.tolist() == values, name
    x = card(rank, 1, dtype=torch.bfloat16)
    dist.all_reduce(x, async_op=True).wait()
    dist.reduce(x, 1)
    assert rank == 0 or x.tolist() == [2, 4]
    part = card(0)
    dist.reduce_scatter_tensor(part, card(rank, 10))
    assert part.item() == [1, 20][rank]
    dist.reduce_scatter(part, [card(10), card(rank)])
    assert part.item() == [20, 1][rank]


def movements(rank):
    own, whole, parts = card(rank + 1), card(0, 0), [card(0), card(0)]
    dist.all_gather_into_tensor(whole, own)
    dist.all_gather(parts, own)
    assert whole.tolist() == torch.cat(parts).tolist() == [1, 2]
    dist.all_to_all_single(whole, card(rank, 10 + rank))
    assert whole.tolist() == [[0, 1], [10, 11]][rank]
    uneven = card(*[0] * (1 + 2 * rank))
    splits = [[0, 1], [2, 1]][rank], [[0, 2], [1, 1]][rank]
    dist.all_to_all_single(uneven, card(rank, 10 + rank), *splits)
    assert uneven.tolist() == [[1], [0, 10, 11]][rank]
    dist.all_to_all(parts, [card(rank), card(10 + rank)])
    assert torch.cat(parts).tolist() == [[0, 1], [10, 11]][rank]
    dist.scatter(own, [card(5), card(6)] if rank == 0 else None)
    dist.gather(own, parts if rank == 1 else None, 1)
    assert rank == 0 or torch.cat(parts).tolist() == [5, 6]
    dist.broadcast(own, 1)
    assert own.item() == 6
    objects = [None, None]
    dist.all_gather_object(objects, {"rank": rank})
    assert objects == [{"rank": 0}, {"rank": 1}]
    dist.barrier()


def point_to_point(rank):
    own, other = card(rank + 1), card(0)
    dist.send(own, 1) if rank == 0 else dist.recv(other, 0)
    assert other.item() == rank
    ops = [dist.P2POp(dist.isend, own, 1 - rank), dist.P2POp(dist.irecv, other, 1 - rank)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    assert other.item() == 2 - rank


def refusals(rank):
    with pytest.raises(RuntimeError, match="cpu"):
        dist.all_reduce(torch.ones(1))
    with pytest.raises(RuntimeError, match="on cpu"):
        dist.all_gather_into_tensor(torch.ones(2), card(1))
    with pytest.raises(RuntimeError, match="contiguous"):
        dist.all_reduce(card(1, 2, 3, 4)[::2])


def groups_and_graphs(rank):
    options = torch_npu._C._distributed_c10d.ProcessGroupHCCL.Options()
    options.hccl_config = {"hccl_buffer_size": 200}
    groups = dist.new_group(backend="hccl", pg_options=options), dist.group.WORLD
    names = {x._get_backend(torch.device("npu")).get_hccl_comm_name(rank) for x in groups}
    assert len(names) == 2
    x, graph = card(rank + 1), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        dist.all_reduce(x, group=groups[0])
        result = x + 1
    assert x.item() == rank + 1
    for total in (3, 6):
        graph.replay()
        assert result.item() == total + 1


def data_parallel(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).npu())
    model(card(2 * rank + 1)).backward()
    assert model.module.weight.grad.item() == 2


def context_parallel(rank):
    def share(given):
        return given | {"block_table": given["block_table"][:, rank::2].contiguous()}

    def on_card(given):
        return {name: x.npu() if isinstance(x, torch.Tensor) else x for name, x in given.items()}

    step = testing.indexer_inputs([700, 90])
    expected = npu_ops.lightning_indexer(**step, top_k=128)
    indices = distributed.lightning_indexer(**on_card(share(step)), top_k=128)
    assert indices.device == torch.device("npu", rank)
    assert torch.equal(indices.cpu().sort().values, expected.sort().values)

    torch.manual_seed(0)
    latents = torch.randn(len(step["key"]), 128, 1, 576).bfloat16()
    given = {"query": torch.randn(2, 1, 16, 576).bfloat16(), "key": latents, "indices": expected}
    given |= {"scale": 0.05, "block_table": step["block_table"], "key_lens": step["key_lens"]}
    one_rank = npu_ops.sparse_attention(**given, value=latents[..., :512])
    own = on_card(share(given))
    result = distributed.sparse_attention(**own, value=own["key"][..., :512])
    torch.testing.assert_close(result.cpu(), one_rank, rtol=0, atol=0.02)


if __name__ == "__main__":
    torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
    assert dist.is_hccl_available()
    dist.init_process_group("hccl")
    checks = reductions, movements, point_to_point, refusals, groups_and_graphs, data_parallel
    for check in (*checks, context_parallel):
        check(dist.get_rank())
    print(f"rank {dist.get_rank()} passed\n", end="")
    dist.destroy_process_group()
