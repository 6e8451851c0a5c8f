"""Checks the lengths and tables that ops take, and describes the batch that they form."""

from typing import NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.batch import Batch, Placement
from npu_ops.layout import check_layout


class KeyNames(NamedTuple):
    """What an op calls a source of keys and its table."""

    key: str = "key"
    table: str = "block_table"


_USUAL_NAMES = KeyNames()


def check_key_layout(
    key: Tensor, layout: str, block_table: Tensor | None, heads: str, names: KeyNames = _USUAL_NAMES
) -> str:
    """Return the layout of `key`, in which pages count as requests."""
    if block_table is None:
        check_layout(names.key, key, layout)
        return layout
    axes = f"[pages, page_size, {heads}, D], since {names.table} is given"
    checks.check_rank(names.key, key, 4, axes)
    return "BSND"


def describe_queries(query: Tensor, layout: str, lens: Tensor | None) -> tuple[int, Placement]:
    """Return the number of requests, and how the canonical `query` holds them."""
    requests, packed = query.shape[0], layout == "TND"
    if packed:
        if lens is None:
            checks.refuse("query_lens", "each request's length, since the layout is TND", None)
        checks.check_rank("query_lens", lens, 1, "[B]")
        requests = lens.shape[0]
    checks.check_tensor("query_lens", lens, (requests,), checks.INDEX_DTYPES, query.device)
    return requests, Placement(query.shape[0], query.shape[1], packed, None, lens, "query_lens")


def describe_batch(
    query: Tensor,
    key: Tensor,
    layout: str,
    query_lens: Tensor | None,
    key_lens: Tensor | None,
    block_table: Tensor | None,
    causal: bool,
    key_ranges: Tensor | None,
    ratio: int = 1,
    names: KeyNames = _USUAL_NAMES,
) -> Batch:
    """Check the shapes that describe a batch. `query` and `key` are canonical already."""
    device, packed = query.device, layout == "TND"
    query_outer, query_inner, _, _ = query.shape
    key_outer, key_inner, _, _ = key.shape

    requests, queries = describe_queries(query, layout, query_lens)
    if key_lens is None and (packed or block_table is not None):
        checks.refuse("key_lens", "each request's length, since the keys are TND or paged", None)
    if key_lens is None and ratio != 1:
        checks.refuse("key_lens", f"each request's tokens, since compress_ratio is {ratio}", None)
    checks.check_tensor("key_lens", key_lens, (requests,), checks.INDEX_DTYPES, device)
    if block_table is not None:
        block_table = as_table(block_table, requests, device, names.table)
    elif key_outer != query_outer:
        expected = f"{requests} requests, like the query (or a {names.table})"
        checks.refuse(names.key, expected, key_outer)

    if key_ranges is not None:
        shape = (query_inner, 2) if packed else (query_outer, query_inner, 2)
        key_ranges = checks.shaped_if_empty(key_ranges, shape)
        checks.check_tensor("key_ranges", key_ranges, shape, checks.INDEX_DTYPES, device)
        key_ranges = key_ranges.unsqueeze(0) if packed else key_ranges

    packed_keys = packed and block_table is None
    keys = Placement(
        key_outer, key_inner, packed_keys, block_table, key_lens, "key_lens", ratio, names.table
    )
    return Batch(requests, queries, keys, causal, key_ranges)


def check_capacity(keys: Placement, key_name: str) -> None:
    holder = key_name if keys.table is None else keys.table_name
    checks.check_size(holder, keys.capacity, 0, checks.MAX_KEYS, "keys a request")


def as_table(
    block_table: Tensor, requests: int, device: torch.device, name: str = "block_table"
) -> Tensor:
    block_table = checks.shaped_if_empty(block_table, (requests, 0))
    if block_table.ndim != 2 or block_table.shape[0] != requests:
        checks.refuse(name, f"shape [{requests}, pages]", list(block_table.shape))
    checks.check_kind(name, block_table, checks.INDEX_DTYPES, device)
    return block_table
