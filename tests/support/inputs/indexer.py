"""Indexer inputs as plain per-request data, and every way of storing them."""

from dataclasses import dataclass

import numpy as np
import torch

import npu_ops
from npu_ops.testing import assert_valid_selection

from support.oracles import indexer as oracle

DTYPES = [torch.int8, torch.float8_e4m3fn, torch.bfloat16, torch.float16, torch.float32]
LAYOUTS = ["BSND", "BNSD", "TND"]
KINDS = [(dtype, "fp32") for dtype in DTYPES] + [(torch.int8, "ascend")]


@dataclass
class Request:
    query: torch.Tensor  # [queries, heads, width]
    key: torch.Tensor  # [keys, width]
    weights: torch.Tensor  # [queries, heads]
    query_scale: torch.Tensor | None = None  # [queries, heads]
    key_scale: torch.Tensor | None = None  # [keys]
    ranges: torch.Tensor | None = None  # [queries, 2]


def random_requests(
    key_lens, query_lens, heads=4, width=32, dtype=torch.int8, *, factors=torch.float32, seed=0
):
    torch.manual_seed(seed)

    def values(*shape):
        if dtype == torch.int8:
            return torch.randint(-128, 128, shape, dtype=dtype)
        return torch.randn(shape).to(dtype)

    return [
        Request(
            values(queries, heads, width),
            values(keys, width),
            torch.randn(queries, heads).to(factors),
            (torch.rand(queries, heads) + 0.5).to(factors),
            (torch.rand(keys) + 0.5).to(factors),
        )
        for keys, queries in zip(key_lens, query_lens, strict=True)
    ]


def junk(shape, like):
    """What must never affect a result."""
    if like.is_floating_point():
        return torch.full(shape, torch.nan).to(like.dtype)
    return torch.full(shape, -128 if like.dtype == torch.int8 else -(10**9), dtype=like.dtype)


def dense(parts, layout, spare, has_heads=True):
    inner = parts[0].shape[1:]
    if layout == "TND":
        return torch.cat([*parts, junk((spare, *inner), parts[0])])
    stored = junk((len(parts), max(map(len, parts)) + spare, *inner), parts[0])
    for slots, part in zip(stored, parts, strict=True):
        slots[: len(part)] = part
    return stored.transpose(1, 2).contiguous() if layout == "BNSD" and has_heads else stored


def paged(parts, table, page_count, page_size):
    pages = junk((page_count, page_size, *parts[0].shape[1:]), parts[0])
    for ids, part in zip(table.tolist(), parts, strict=True):
        for page, rows in zip(ids, part.split(page_size) if len(part) else [], strict=False):
            pages[page, : len(rows)] = rows
    return pages


def shuffled_table(requests, page_size, spare, dtype):
    counts = [-(-len(each.key) // page_size) for each in requests]
    page_count = sum(counts) + spare
    ids = torch.randperm(page_count, dtype=dtype)[: sum(counts)].split(counts)
    return dense(ids, "BSND", spare), page_count


def stored(requests, layout="BSND", page_size=None, spare=0, index_dtype=torch.int32):
    """Keyword arguments for the ops, with `spare` unused slots, pages and table entries."""
    arguments = {"layout": layout}
    for name in ("query", "weights", "query_scale"):
        if getattr(requests[0], name) is not None:
            arguments[name] = dense([getattr(each, name) for each in requests], layout, spare)
    if requests[0].ranges is not None:
        ranges = [each.ranges.to(index_dtype) for each in requests]
        arguments["key_ranges"] = dense(ranges, layout, spare, has_heads=False)
    arguments["query_lens"] = torch.tensor([len(r.query) for r in requests], dtype=index_dtype)
    arguments["key_lens"] = torch.tensor([len(r.key) for r in requests], dtype=index_dtype)

    if page_size:
        table, page_count = shuffled_table(requests, page_size, spare, index_dtype)
        arguments["block_table"] = table
    for name in ("key", "key_scale"):
        if getattr(requests[0], name) is not None:
            parts = [getattr(each, name).unsqueeze(1) for each in requests]
            arguments[name] = (
                paged(parts, table, page_count, page_size)
                if page_size
                else dense(parts, layout, spare)
            )
    return arguments


def by_request(result, requests, layout, padding):
    """Split a result into [queries, columns] for each request; other rows must hold `padding`."""
    rows = result.squeeze(2 if layout == "BSND" else 1)
    counts = [len(each.query) for each in requests]
    if layout == "TND":
        *parts, unused = rows.split([*counts, len(rows) - sum(counts)])
    else:
        parts = [part[:count] for part, count in zip(rows, counts, strict=True)]
        unused = torch.cat([part[count:] for part, count in zip(rows, counts, strict=True)])
    assert (unused == padding).all()
    return parts


def scores_of(requests, layout="BSND", page_size=None, **options):
    """[queries, keys] for each request."""
    result = npu_ops.lightning_indexer_scores(**stored(requests, layout, page_size), **options)
    parts = by_request(result, requests, layout, -torch.inf)
    return [part[:, : len(each.key)] for part, each in zip(parts, requests, strict=True)]


def assert_matches_oracle(
    requests, arguments, *, exact, top_k=16, causal=True, rounding="fp32", in_order=True
):
    """The scores are the oracle's, and the selection is exactly the best of those scores."""
    arguments = arguments | {"causal": causal, "rounding": rounding}
    scores = npu_ops.lightning_indexer_scores(**arguments)
    indices, kept = npu_ops.lightning_indexer(
        **arguments, top_k=top_k, sorted=in_order, return_scores=True
    )
    assert (scores.dtype, indices.dtype, kept.dtype) == (torch.float32, torch.int32, torch.float32)
    results = [
        by_request(result, requests, arguments["layout"], padding)
        for result, padding in ((scores, -torch.inf), (indices, -1), (kept, -torch.inf))
    ]
    for request, scores, indices, kept in zip(requests, *results, strict=True):
        keys = len(request.key)
        assert (scores[:, keys:] == -torch.inf).all()
        actual, expected = scores[:, :keys].numpy(), oracle.scores(request, causal, rounding)
        if exact:
            np.testing.assert_array_equal(actual, expected)
        else:
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * largest)
        for row, sees, chosen, values in zip(
            actual, oracle.visible(request, causal), indices.tolist(), kept.numpy(), strict=True
        ):
            assert chosen == oracle.top(row, top_k, np.flatnonzero(sees), in_order)
            np.testing.assert_array_equal(values, np.append(row, -np.inf)[chosen])


def assert_selects_as_oracle(
    indices, requests, layout, *, causal=True, rounding="fp32", **tolerance
):
    """For back ends with their own rounding and ties."""
    for request, rows in zip(requests, by_request(indices, requests, layout, -1), strict=True):
        scores = torch.from_numpy(oracle.scores(request, causal, rounding))
        assert_valid_selection(rows, scores, **tolerance)


def is_exact(backend, dtype=torch.int8):
    return backend not in ("reference", "triton") and dtype == torch.int8


def scattered(tensor, random):
    """The same values, with the axes stored in a random order, with gaps and an offset."""
    order = random.sample(range(tensor.ndim), tensor.ndim)
    steps = [random.choice([1, 1, 2]) for _ in order]
    room = junk([1 + tensor.shape[a] * step for a, step in zip(order, steps, strict=True)], tensor)
    view = room[tuple(slice(1, None, step) for step in steps)]
    return view.permute(np.argsort(order).tolist()).copy_(tensor)


def prolog_inputs(tokens=5, heads=4, width=128, pairs=32, dtype=torch.float32, cache=torch.int8):
    angles = torch.rand(tokens, pairs) * 6
    return {
        "query": torch.randn(tokens, heads, width).to(dtype),
        "key": (torch.randn(tokens, width) * 3 + 1).to(dtype),
        "weights": torch.randn(tokens, heads).to(dtype),
        "cos": angles.cos().to(dtype),
        "sin": angles.sin().to(dtype),
        "norm_weight": torch.randn(width).to(dtype),
        "norm_bias": torch.randn(width),
        "key_cache": torch.zeros(tokens + 1, 2, 1, width).to(cache),
        "key_scale_cache": torch.zeros(tokens + 1, 2, 1) if cache.itemsize == 1 else None,
        "slots": torch.randperm(2 * tokens + 2)[:tokens],
    }
