"""Each test's function runs on every rank of a gloo group on loopback."""

import datetime
import multiprocessing
import os
import random
import traceback
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import npu_ops
from npu_ops import ParametersInvalid, distributed, testing

from support.inputs import attention as attention_inputs
from support.inputs import indexer as indexer_inputs

pytestmark = pytest.mark.full


def serve(rank, count, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store, timeout, count, rank)
    while True:
        function, arguments = pipe.recv()
        try:
            function(rank, count, *arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


class World:
    def __init__(self, count, folder):
        context, store = multiprocessing.get_context("spawn"), (folder / "store").as_uri()
        self.pipes, theirs = zip(*(context.Pipe() for _ in range(count)), strict=True)
        self.processes = [
            context.Process(target=serve, args=(rank, count, store, pipe), daemon=True)
            for rank, pipe in enumerate(theirs)
        ]
        for process in self.processes:
            process.start()

    def run(self, function, *arguments, survivors=None):
        for pipe in self.pipes:
            pipe.send((function, arguments))
        failures = [
            pipe.recv() if pipe.poll(120) else "it hangs" for pipe in self.pipes[:survivors]
        ]
        assert not any(failures), "\n".join(filter(None, failures))

    def close(self):
        for process in self.processes:
            process.kill()


@pytest.fixture(scope="module", params=[2, 3])
def world(request, tmp_path_factory):
    started = World(request.param, tmp_path_factory.mktemp("world"))
    yield started
    started.close()


def share(given, rank, count):
    """Only this rank's pages, so that it cannot read another's."""
    table = given["block_table"][:, rank::count]
    used = (table >= 0) & (table < len(given["key"]))
    own = {name: x[table[used].long()] for name, x in given.items() if name in CACHED}
    if given.get("value") is given["key"]:
        own["value"] = own["key"]
    return (
        given | own | {"block_table": (used.flatten().cumsum(0).view_as(used) - 1).where(used, -1)}
    )


CACHED = ("key", "key_scale", "key_rope", "value", "value_scale")


def selects_as_one_device(rank, count, seed):
    pick = random.Random(seed)
    size = pick.randint(1, 3)
    key_lens, query_lens = (
        [pick.choice(x) for _ in range(size)] for x in ([0, 3, 70, 200], [0, 1, 4])
    )
    dtype, rounding = pick.choice(indexer_inputs.KINDS)
    requests = indexer_inputs.random_requests(
        key_lens, query_lens, pick.choice([1, 4]), 8, dtype, seed=seed
    )
    kind, with_ranges = pick.choice(["distinct", "tied", "special"]), pick.random() < 0.3
    for each in requests:
        if kind == "tied":
            each.key, each.key_scale = each.key[torch.arange(len(each.key)) % 3], None
        if kind == "special":
            choices = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, 1.0])
            each.key_scale = choices[torch.randint(5, each.key_scale.shape)]
        if with_ranges:
            each.ranges = torch.randint(0, 120, (len(each.query), 2))
    given = indexer_inputs.stored(
        requests, pick.choice(indexer_inputs.LAYOUTS), pick.choice([1, 5, 16]), pick.randint(0, 1)
    )
    given |= {"top_k": pick.choice([0, 1, 16, 150]), "rounding": rounding, "return_scores": True}
    given |= {"causal": pick.random() < 0.7, "sorted": pick.random() < 0.7}
    actual = distributed.lightning_indexer(**share(given, rank, count))
    torch.testing.assert_close(
        actual, npu_ops.lightning_indexer(**given), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("seed", range(60))
def test_the_indexer_gives_exactly_one_devices_result(world, seed):
    world.run(selects_as_one_device, seed)


def attends_as_the_oracle(rank, count, seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    shape = {
        "dtype": pick.choice(attention_inputs.FLOATS),
        "cache_dtype": pick.choice([None, torch.int8]),
    }
    shape |= {"kv_heads": pick.choice([1, 3]), "heads": 3, "rope": pick.choice([0, 8])}
    shape |= {"value_width": pick.choice([None, 7]), "k": pick.choice([0, 2, 40])}
    requests = [
        attention_inputs.random_request(pick.choice([0, 3, 90]), pick.choice([0, 1, 3]), **shape)
        for _ in range(pick.randint(1, 3))
    ]
    given = attention_inputs.stored(
        requests, pick.choice(indexer_inputs.LAYOUTS), pick.choice([1, 16]), pick.randint(0, 1)
    )
    options = {"causal": pick.random() < 0.7, "sinks": pick.choice([None, torch.randn(3)])}
    attention_inputs.assert_attends_as_oracle(
        requests, share(given, rank, count), 0.2, op=distributed.sparse_attention, **options
    )


@pytest.mark.parametrize("seed", range(40))
def test_attention_matches_the_oracle(world, seed):
    world.run(attends_as_the_oracle, seed)


def treats_infinities_as_one_device(rank, count):
    key = torch.tensor([-torch.inf, 1, torch.inf]).view(3, 1, 1, 1)
    given = {"query": torch.ones(1, 4, 2, 1), "key": key, "value": torch.ones_like(key)}
    given |= {"indices": [[[[0, 0]], [[0, 1]], [[1, 2]], [[-1, -1]]]], "key_lens": [3]}
    given |= {"block_table": torch.tensor([[0, 1, 2]]), "causal": False, "return_lse": True}
    actual = distributed.sparse_attention(**share(given, rank, count), scale=1.0)
    torch.testing.assert_close(actual, npu_ops.sparse_attention(**given, scale=1.0), equal_nan=True)


def test_infinite_logits(world):
    world.run(treats_infinities_as_one_device)


def sends_the_documented_bytes(rank, count):
    sent, real = [], dist.all_gather
    dist.all_gather = lambda outs, own, group: (sent.append(own.nbytes), real(outs, own, group))
    try:
        for keys in (100, 20_000):
            given = share(testing.indexer_inputs([keys], heads=4), rank, count)
            out = torch.zeros(1, 1, 1, 2048, dtype=torch.int32)
            assert distributed.lightning_indexer(**given, out=out) is out
            paged, key = {x: given[x] for x in ("block_table", "key_lens")}, given["key"].bfloat16()
            distributed.sparse_attention(given["query"].bfloat16(), key, key, out, 1e-4, **paged)
    finally:
        dist.all_gather = real
    assert sent == [32, 8 * 2048, 32, 4 * (128 * 2 + 4)] * 2


def test_what_is_sent_does_not_grow_with_the_context(world):
    world.run(sends_the_documented_bytes)


FAULTS = {
    "top_k: expected the same on every rank, got 2048 on rank 0, 7 on rank 1": {"top_k": 7},
    "query: expected the same": testing.indexer_inputs([300], 2, heads=4),
    r"key_lens: expected the same.*\[300] on rank 0, \[299]": {"key_lens": [299]},
    "causal: expected the same": {"causal": False},
    r"block_table\[0, 0]: expected a page id": {"block_table": [[99]]},
    "layout: expected one of": {"layout": "NCHW"},
    "block_table: expected this rank's pages": {
        "block_table": None,
        "key": torch.zeros(1, 9, 1, 128).char(),
        "key_scale": None,
    },
    r"out: expected shape": {"out": torch.zeros(3).int()},
}


def all_raise(rank, count, message):
    given = share(testing.indexer_inputs([300], heads=4), rank, count)
    with pytest.raises(ParametersInvalid, match=message):
        distributed.lightning_indexer(**given | (FAULTS[message] if rank == 1 else {}))
    assert (distributed.lightning_indexer(**given) >= 0).sum() == 300  # the group is still in step


@pytest.mark.parametrize("message", FAULTS)
def test_one_ranks_fault_raises_on_all(world, message):
    world.run(all_raise, message)


def refuse_bad_attention(rank, count):
    torch.manual_seed(0)
    request = attention_inputs.random_request(20, 1)
    given = share(attention_inputs.stored([request], page_size=4), rank, count) | {"scale": 1.0}
    beyond = attention_inputs.stored([replace(request, indices=request.indices * 0 + 20)])[
        "indices"
    ]
    with pytest.raises(ParametersInvalid, match=r"indices\[.*got 20"):
        distributed.sparse_attention(**given | {"indices": beyond})
    with pytest.raises(ParametersInvalid, match="op: expected the same"):
        distributed.sparse_attention(**given) if rank else distributed.lightning_indexer(
            **testing.indexer_inputs([1])
        )


def test_attention_checks_positions_and_that_all_ranks_attend(world):
    world.run(refuse_bad_attention)


def use_a_subgroup(rank, count):
    group, given = dist.new_group([0, count - 1]), testing.indexer_inputs([700], heads=4)
    if rank in (0, count - 1):
        actual = distributed.lightning_indexer(**share(given, min(rank, 1), 2), group=group)
        assert torch.equal(actual, npu_ops.lightning_indexer(**given))
    else:
        with pytest.raises(ParametersInvalid, match="that this rank is in"):
            distributed.lightning_indexer(**given, group=group)


def test_the_callers_group_is_used(world):
    world.run(use_a_subgroup)


def outlive_a_rank(rank, count):
    dist.barrier()
    if rank:
        os._exit(0)
    with pytest.raises(RuntimeError, match=r"(?i)connection (closed|reset)|broken pipe"):
        distributed.lightning_indexer(**testing.indexer_inputs([9]))


def test_a_dead_rank_is_the_groups_error(tmp_path):
    world = World(2, tmp_path)
    try:
        world.run(outlive_a_rank, survivors=1)
    finally:
        world.close()


def test_no_group_is_a_clear_error():
    with pytest.raises(ParametersInvalid, match="call init_process_group first"):
        distributed.lightning_indexer(**testing.indexer_inputs([9]))
