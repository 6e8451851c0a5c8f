import copy
import random

import pytest
import torch

from npu_ops import (
    CacheFull,
    KVCache,
    PagedCache,
    ParametersInvalid,
    lightning_indexer,
    npu_dynamic_quant,
)
from npu_ops.cache import pool_base
from npu_ops.formats.keys import MODES

STREAMS = {"id": ((), torch.int64), "row": ((2, 3), torch.float8_e4m3fn)}


def rows_of(ids):
    ids = torch.tensor(ids, dtype=torch.int64)
    return {"id": ids, "row": (ids % 16)[:, None, None].expand(-1, 2, 3).to(torch.float8_e4m3fn)}


def assert_holds(pool, lists):
    seqs = list(lists)
    assert pool.lengths(seqs).tolist() == [len(ids) for ids in lists.values()]
    used = set()
    for seq, table in zip(seqs, pool.block_table(seqs), strict=True):
        ids, read = lists[seq], pool.read(seq)
        pages = table[: -(-len(ids) // pool.page_size)]
        assert read["id"].tolist() == pool.pages("id")[pages].flatten()[: len(ids)].tolist() == ids
        assert torch.equal(read["row"].float(), rows_of(ids)["row"].float())
        used |= set(pages.tolist())
    assert pool.usage().used_bytes == len(used) * pool.page_size * pool.bytes_per_token


def random_ranges(rng, removed):
    cuts = sorted(rng.randint(0, removed) for _ in range(2 * rng.randrange(4)))
    return [
        (begin, end - begin)
        for begin, end in zip(cuts[::2], cuts[1::2], strict=True)
        if end > begin
    ]


@pytest.mark.parametrize("room", ["memory", "budget", "spill"])
@pytest.mark.parametrize("seed", range(8))
def test_every_operation_against_plain_lists(tmp_path, monkeypatch, room, seed):
    monkeypatch.setattr(pool_base, "_MOVE_BYTES", 50)
    rng, lists, next_id, refusals = random.Random(seed), {}, 0, 0
    options = {"memory_budget": None if room == "memory" else 48 * 14}
    options["spill_dir"] = tmp_path / "spill" if room == "spill" else None
    pool = PagedCache(STREAMS, page_size=[1, 3, 4, 16][seed % 4], **options)
    weights = {
        "append": 30,
        "extend": 10,
        "rollback": 25,
        "fork": 10,
        "free": 10,
        "load": 2,
        "copy": 1,
        "clear": 1,
    }

    for action in rng.choices(list(weights), list(weights.values()), k=250):
        seq = rng.choice([*lists, rng.randrange(4)])
        old, new = lists.get(seq, []), list(range(next_id, next_id := next_id + rng.randrange(20)))
        before = pool.usage()
        try:
            if action == "append":
                pool.append(rows_of(new), seq)
                lists[seq] = old + new
            elif action == "extend":
                slots = pool.extend(len(new), seq)
                for name, rows in rows_of(new).items():
                    pool.pages(name).flatten(0, 1)[slots] = rows
                lists[seq] = old + new
            elif action == "rollback":
                start = rng.randint(0, len(old))
                ranges = random_ranges(rng, len(old) - start)
                pool.rollback(len(old) - start, ranges, seq)
                lists[seq] = old[:start] + [
                    old[start + at + i] for at, size in ranges for i in range(size)
                ]
            elif action == "fork":
                child = pool.fork(seq)
                assert not lists.get(child)
                assert pool.usage() == before
                lists[child] = old
            elif action == "free":
                pool.free(seq)
                lists.pop(seq, None)
            elif action == "load":
                pool.save(tmp_path / "pool")
                pool = PagedCache.load(tmp_path / "pool", **options)
            elif action == "copy":
                pool, original = copy.deepcopy(pool), pool
                original.pages("id").zero_()
            else:
                pool.clear()
                lists.clear()
                assert pool.usage() == (0, 0, 0)
        except CacheFull:
            refusals += 1
            assert pool.usage() == before
        assert_holds(pool, lists)
        assert pool.usage().memory_bytes <= (options["memory_budget"] or torch.inf)
    assert (refusals > 0) == (room == "budget")


@pytest.mark.parametrize("key_mode", MODES)
@pytest.mark.parametrize("value_mode", MODES)
def test_reserved_tokens_keep_their_bytes(key_mode, value_mode):
    cache = KVCache(2, 40, key_mode=key_mode, value_mode=value_mode, page_size=4)
    cache.append(*torch.randn(2, 10, 2, 40))
    before, fork = cache.pool.read(), cache.fork()
    cache.rollback(6, [(1, 2), (4, 1)])
    for name, rows in before.items():
        assert torch.equal(cache.pool.read()[name], rows[[0, 1, 2, 3, 5, 6, 8]])
        assert torch.equal(cache.pool.read(fork)[name], rows)
    cache.rollback(7, [(6, 1)])
    assert torch.equal(cache.pool.read()["key"], before["key"][8:9])


def test_a_fork_copies_only_the_page_that_it_writes():
    pool = PagedCache(STREAMS, page_size=4)
    pool.append(rows_of(range(10)))
    pool.append(rows_of([10]), fork := pool.fork())
    assert pool.block_table([0, fork, 9]).tolist() == [[0, 1, 2], [0, 1, 3], [0, 0, 0]]


@pytest.mark.parametrize("budget", [None, 14 * 3000])
def test_growth_moves_the_history_a_few_times(budget):
    pool, moved, address = PagedCache(STREAMS, page_size=1, memory_budget=budget), 0, 0
    for length in range(3000):
        pool.extend(1)
        if address != (address := pool.pages("id").data_ptr()):
            moved += length
            assert 2 * length <= 3000 or budget is None  # both copies fit the budget
    assert moved < 2 * 3000


def test_rows_from_the_pool_itself():
    pool = PagedCache({"id": ((), torch.int64)}, page_size=2)
    pool.append({"id": torch.arange(8)})
    pool.rollback(7)
    pool.append({"id": pool.pages("id").flatten()[:5]})
    assert pool.read()["id"].tolist() == [0, 0, 1, 2, 3, 4]


def test_in_and_out_of_inference_mode():
    with torch.inference_mode():
        pool = PagedCache(STREAMS, page_size=4)
        pool.append(rows_of([0]))
    pool.append(rows_of([1]))
    assert_holds(pool, {0: [0, 1]})


@pytest.mark.parametrize("budget", [None, 0])
def test_the_indexer_reads_a_pool_in_place(backend, tmp_path, budget):
    streams = {"key": ((1, 32), torch.int8), "scale": ((1,), torch.float32)}
    pool = PagedCache(streams, page_size=16, memory_budget=budget, spill_dir=tmp_path)
    codes, scales = npu_dynamic_quant(torch.randn(2, 100, 1, 32))
    for first in range(0, 100, 20):
        for seq in (0, 1):
            pool.append(
                {"key": codes[seq, first : first + 20], "scale": scales[seq, first : first + 20]},
                seq,
            )
    assert (pool.usage().disk_bytes > 0) == (budget == 0)

    query, weights = torch.randint(-99, 99, (2, 1, 4, 32), dtype=torch.int8), torch.rand(2, 1, 4)
    paged = {"block_table": pool.block_table([0, 1]), "key_lens": pool.lengths([0, 1])}
    actual = lightning_indexer(
        query, pool.pages("key"), weights, key_scale=pool.pages("scale"), top_k=9, **paged
    )
    assert torch.equal(actual, lightning_indexer(query, codes, weights, key_scale=scales, top_k=9))


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("rollback", (11,), "remove: expected 0 to 10, got 11"),
        ("rollback", (-1,), "remove: "),
        ("rollback", (6, [(1, 2), (2, 1)]), r"reserve\[1\]: .*\[3, 6\)"),
        ("rollback", (6, [(4, 1), (1, 2)]), r"reserve\[1\]"),
        ("rollback", (6, [(1, 2), (4, 3)]), r"reserve\[1\]"),
        ("rollback", (6, [(1, 0)]), r"reserve\[0\]"),
        ("rollback", (6, [(-1, 2)]), r"reserve\[0\]"),
        ("rollback", (6, [(1.0, 2)]), r"reserve\[0\]: expected an integer"),
        ("rollback", (6, (1, 2)), "reserve: expected pairs"),
        ("append", ({"id": torch.arange(2)},), r"rows: .*\['id', 'row'\], got \['id'\]"),
        (
            "append",
            (rows_of([1]) | {"id": torch.arange(2)},),
            r"rows\['row'\]: expected shape \[2, 2, 3\]",
        ),
        (
            "append",
            (rows_of([1]) | {"row": torch.ones(1, 2, 3)},),
            r"rows\['row'\]: expected dtype",
        ),
        ("append", (rows_of([1]) | {"id": torch.tensor(1)},), r"rows\['id'\]: expected 1 dim"),
        ("append", (rows_of([1]), "a"), "seq: expected an integer"),
        ("extend", (2**28,), "n: expected 0 to 268435446 more tokens"),
        ("pages", ("key",), "name: expected one of id, row"),
        ("block_table", (0,), "seqs: expected a list"),
        ("lengths", ([-1],), "seq: "),
        ("save", (3,), "path: expected a path"),
    ],
)
def test_a_bad_call_changes_nothing(method, arguments, message):
    pool = PagedCache(STREAMS, page_size=4)
    pool.append(rows_of(range(10)))
    with pytest.raises(ParametersInvalid, match=message):
        getattr(pool, method)(*arguments)
    assert_holds(pool, {0: list(range(10))})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"streams": {}}, "streams: "),
        ({"streams": {"a": (4, torch.int8)}}, r"streams\['a'\]: expected \(row shape, dtype\)"),
        ({"streams": {"a": ((0,), torch.int8)}}, r"streams\['a'\]: expected 1 to"),
        ({"streams": {"a": ((4,), "int8")}}, r"streams\['a'\]: expected dtype"),
        ({"streams": {"a": ((2**30,), torch.int8)}}, "bytes a page"),
        ({"page_size": 0}, "page_size: "),
        ({"memory_budget": -1}, "memory_budget: "),
        ({"spill_dir": __file__}, "spill_dir: expected a directory"),
        ({"spill_dir": ".", "device": "meta"}, "spill_dir: expected None"),
        ({"device": "tape"}, "device: "),
    ],
)
def test_bad_pools(options, message):
    with pytest.raises(ParametersInvalid, match=message):
        PagedCache(**{"streams": STREAMS} | options)


def test_bad_kv_caches():
    with pytest.raises(ParametersInvalid, match="value_mode: expected one of none, int8, tq3, tq4"):
        KVCache(2, 8, value_mode="fp8")
    with pytest.raises(
        ParametersInvalid, match=r"value: expected shape \[3, 2, 8\], got \[2, 2, 8\]"
    ):
        KVCache(2, 8).append(torch.ones(3, 2, 8), torch.ones(2, 2, 8))
