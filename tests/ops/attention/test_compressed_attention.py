"""Attention over a sliding window and a compressed cache."""

import random

import pytest
import torch

import npu_ops
from npu_ops import PackedViews

from support.errors import refused
from support.inputs.indexer import scattered
from support.oracles import deepseek_v4 as oracle

ROW_BYTES = {"flashmla_v4": 584, "ascend_v4": 640}


def random_cache(format, pages, page_size, width, pick):
    rows = torch.randn(pages, page_size, 1, width)
    if isinstance(format, torch.dtype):
        return scattered(rows.to(format), pick) if pick.random() < 0.3 else rows.to(format)
    if format in ROW_BYTES:
        memory = torch.zeros(pages, page_size, 1, ROW_BYTES[format], dtype=torch.uint8)
        cache = npu_ops.packed_views(memory, format)
    else:
        values, rope = rows[..., :-6].char(), rows[..., -6:].clone()
        cache = PackedViews(values, torch.zeros(pages, page_size, 1, 2), rope)
    slots = torch.arange(pages * page_size)
    npu_ops.write_packed_cache(cache, slots, rows.flatten(0, 1), backend="reference")
    return cache


def problem(key_lens, query_lens, pick, format, width, heads, dtype, ratio, k, size, page_size):
    """Padded queries on shuffled pages. The window's table lacks the pages that nobody sees."""
    requests, pages = len(key_lens), max(key_lens) // page_size + 1
    given = {"query": torch.randn(requests, max(query_lens), heads, width).to(dtype)}
    given |= {"key_lens": key_lens, "query_lens": query_lens, "scale": width**-0.5}
    given |= {"window_size": size, "sinks": torch.randn(heads) + 2}
    for name, table in (("window", "window_table"), ("compressed", "block_table"))[
        : 1 + bool(ratio)
    ]:
        given[name] = random_cache(format, requests * pages, page_size, width, pick)
        given[table] = torch.randperm(requests * pages).view(requests, pages)
    for request, (keys, queries) in enumerate(zip(key_lens, query_lens, strict=True)):
        given["window_table"][request, : max(0, keys - queries - size + 1) // page_size] = -7
    if ratio:
        given["compress_ratio"] = ratio
    if ratio and k is not None:
        shape = max(query_lens), 1, k
        given["indices"] = torch.stack([torch.randint(-1, n // ratio, shape) for n in key_lens])
    return given


def expected(given):
    query, causal = given["query"], given.get("causal", True)
    out, lse = torch.zeros(query.shape).double(), torch.full(query.shape[:-1], -torch.inf).double()
    window, compressed = (oracle.decoded(given.get(x, query)) for x in ("window", "compressed"))

    def rows(cache, table, positions):
        page_size = cache.shape[1]
        return [cache[table[p // page_size], p % page_size, 0] for p in positions]

    for b, (keys, queries) in enumerate(zip(given["key_lens"], given["query_lens"], strict=True)):
        for i in range(queries):
            seen = keys - queries + i + 1 if causal else keys
            tokens = range(max(0, seen - given["window_size"]), seen)
            if "window_indices" in given:
                tokens = [p for p in given["window_indices"][b, i, 0].tolist() if 0 <= p < seen]
            taken = rows(window, given["window_table"][b], tokens)
            if "compressed" in given:
                entries = range(seen // given["compress_ratio"])
                if "indices" in given:
                    entries = [j for j in given["indices"][b, i, 0].tolist() if j in entries]
                taken += rows(compressed, given["block_table"][b], entries)
            if taken:
                arguments = query[b, i], torch.stack(taken), given["scale"], given.get("sinks")
                out[b, i], lse[b, i] = oracle.attention(*arguments)
    return out, lse


def check(given, results=None):
    results = results or npu_ops.compressed_attention(**given, return_lse=True)
    tolerance = 1e-4 if given["query"].dtype == torch.float32 else 2e-2
    assert results[0].dtype == given["query"].dtype
    for actual, wanted in zip(results, expected(given), strict=True):
        torch.testing.assert_close(actual.double(), wanted, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("format", "ratio", "k"),
    [
        (torch.bfloat16, 4, 70),
        ("flashmla_v4", 4, 70),
        ("ascend_v4", 128, None),
        ("ascend_v4", 0, 0),
    ],
    ids=str,
)
def test_the_models_three_kinds_of_layer(backend, format, ratio, k):
    torch.manual_seed(0)
    shape = format, 512, 64, torch.bfloat16, ratio, k, 128, 64
    check(problem([384, 3], [2, 1], random.Random(0), *shape))


@pytest.mark.parametrize("seed", range(60))
def test_random_batches(backend, seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    torch.set_num_threads(pick.randint(1, 3))
    dtype = pick.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16])
    format, width = pick.choice([(dtype, 19), (dtype, 64), ("int8", 44), ("int8", 70)])
    key_lens = [pick.choice([0, 1, 5, 40, 400]) for _ in range(pick.randint(1, 2))]
    query_lens = [pick.randint(0, 3) for _ in key_lens]
    heads, ratio, k = (
        pick.choice([1, 3, 6, 20]),
        pick.choice([0, 1, 3]),
        pick.choice([None, 0, 300]),
    )
    size, page_size = pick.choice([0, 1, 4, 128]), pick.choice([1, 7, 64])
    shape = format, width, heads, dtype, ratio, k, size, page_size
    given = problem(key_lens, query_lens, pick, *shape)
    if pick.random() < 0.3:
        del given["sinks"]
    if pick.random() < 0.3:
        given["window_table"].clamp_(min=0)
        given["causal"] = pick.random() < 0.5
        if pick.random() < 0.7:
            shape = max(query_lens), 1, 9
            given["window_indices"] = torch.stack([torch.randint(-1, n, shape) for n in key_lens])
    check(given)


def small():
    torch.manual_seed(0)
    return problem([9, 6], [2, 2], random.Random(0), torch.float32, 8, 2, torch.float32, 4, 3, 3, 2)


@pytest.mark.parametrize("layout", ["BSND", "BNSD", "TND"])
def test_dense_caches_in_each_layout(backend_on_best_isa, layout):
    given = small()
    dense = {x: given[x] for x in ("query", "indices")}
    for name, table in (("window", "window_table"), ("compressed", "block_table")):
        dense[name] = given[name][given[table].clamp(min=0)].flatten(1, 2)
    lengths = {"query": [2, 2], "indices": [2, 2], "window": [9, 6], "compressed": [2, 1]}
    for name, x in dense.items():
        packed = torch.cat([each[:n] for each, n in zip(x, lengths[name], strict=True)])
        dense[name] = {"BSND": x, "BNSD": x.transpose(1, 2), "TND": packed}[layout]
    dense |= {"window_table": None, "block_table": None, "layout": layout}
    results = npu_ops.compressed_attention(**given | dense, return_lse=True)
    back = {"BSND": lambda x: x, "BNSD": lambda x: x.transpose(1, 2)}
    check(given, list(map(back.get(layout, lambda x: x.unflatten(0, (2, 2))), results)))


def test_rows_that_nobody_sees_may_hold_anything(backend):
    given = small() | {"indices": torch.tensor([0, -1]).expand(2, 2, 1, 2)}
    clean = npu_ops.compressed_attention(**given)
    for name, table, used in (
        ("window", "window_table", [range(5, 9), range(2, 6)]),
        ("compressed", "block_table", [[0], [0]]),
    ):
        poisoned = torch.full_like(given[name], torch.nan)
        for b, p in [(0, x) for x in used[0]] + [(1, x) for x in used[1]]:
            slot = given[table][b, p // 2], p % 2
            poisoned[slot] = given[name][slot]
        given[name] = poisoned
    assert torch.equal(npu_ops.compressed_attention(**given), clean)


ones = torch.ones


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": [[[[1]], [[2]]], [[[0]], [[0]]]]}, "indices[0, 1, 0, 0]: expected -1 or...2"),
        ({"indices": ones(2, 2, 2, 3).int()}, "indices: expected shape [2, 2, 1, any]"),
        ({"window_indices": ones(2, 2, 1, 1).int()}, "window_table[0, 0]: expected a page id...-7"),
        (
            {"window_indices": 6 * ones(2, 2, 1, 1).int(), "window_table": ones(2, 5).int()},
            "window_indices[1, 0, 0, 0]: expected -1 or a position...got 6",
        ),
        ({"window_size": 5}, "window_table[0, 1]: expected a page id from 0 to 9...got -7"),
        ({"window_size": -1}, "window_size: expected 0 to...got -1"),
        ({"window_table": ones(2, 4).int()}, "key_lens[0]: expected a length from 0 to 8, got 9"),
        ({"window_table": ones(1, 5).int()}, "window_table: expected shape [2, pages]"),
        ({"window_table": None}, "window: expected 2 requests, like the query (or a window_table)"),
        ({"block_table": [[0], [10]]}, "block_table[1, 0]...got 10"),
        ({"block_table": [[], []]}, "key_lens[0]: expected a length from 0 to 3, got 9"),
        ({"compress_ratio": 0}, "compress_ratio: expected 1 to 65536, got 0"),
        ({"compressed": None}, "indices: expected None, since compressed is None"),
        ({"compressed": ones(10, 2, 1, 8).half()}, "compressed: expected the window's format"),
        (
            {"compressed": ones(10, 2, 1, 9)},
            "compressed: expected 8 channels, like the query, got 9",
        ),
        ({"window": ones(10, 2, 2, 8)}, "window: expected 1 head, got 2"),
        ({"window": ones(10, 2, 1, 8).byte()}, "window: expected floats, or PackedViews"),
        (
            {"window": PackedViews(ones(10, 2, 1, 4).byte(), ones(10, 2, 1), None)},
            "window.values: expected dtype torch.int8 or torch.float8_e4m3fn, got torch.uint8",
        ),
        ({"window": None}, "window: expected a tensor"),
        ({"key_lens": None}, "key_lens: expected each request's length"),
        ({"sinks": ones(3)}, "sinks: expected shape [2]"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(backend_on_best_isa, change, message):
    out = torch.full((2, 2, 2, 8), 7.0)
    with refused(message):
        npu_ops.compressed_attention(**small() | change, out=out)
    assert (out == 7).all()
