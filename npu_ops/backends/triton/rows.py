"""`npu_ops.batch.Batch` inside a kernel. Lengths are clamped, and a bad page is masked."""

from typing import NamedTuple

import triton
import triton.language as tl

from npu_ops import batch as host
from npu_ops.backends.triton.views import Value, View, at, restored, small_view, unspecialised

REQUESTS_AT_ONCE = tl.constexpr(256)


class Side(NamedTuple):
    lens: View | None
    table: View | None
    outer: int
    capacity: int
    page_size: tl.constexpr
    packed: tl.constexpr
    ratio: tl.constexpr


class Batch(NamedTuple):
    requests: int
    queries: Side
    keys: Side
    ranges: View | None
    causal: tl.constexpr
    window: tl.constexpr  # 0 for none


def side_of(given: host.Placement) -> Side:
    views = small_view(given.lens), small_view(given.table)
    sizes = unspecialised(given.outer), unspecialised(given.capacity)
    page_size = 0 if given.table is None else max(1, given.inner)
    return Side(*views, *sizes, *map(tl.constexpr, (page_size, given.packed, given.ratio)))


def batch_of(batch: host.Batch) -> Batch:
    return Batch(
        unspecialised(batch.requests),
        side_of(batch.queries),
        side_of(batch.keys),
        small_view(batch.key_ranges),
        tl.constexpr(batch.causal),
        tl.constexpr(batch.window or 0),
    )


@triton.jit
def length_of(side: Side, request: Value, mask: Value) -> Value:
    """In tokens. An unfinished group of them needs no row."""
    length = restored(side.capacity)
    if side.ratio > 1:
        length = (length.to(tl.int64) + 1) * side.ratio - 1
    if side.lens is not None:
        length = tl.minimum(tl.maximum(tl.load(at(side.lens, request), mask, 0), 0), length)
    return length.to(tl.int64)


@triton.jit
def _rows_for(side: Side, tokens: Value) -> Value:
    if side.ratio > 1:
        tokens //= side.ratio.value
    return tokens


@triton.jit
def find_query(batch: Batch, row: Value, lanes: Value) -> Value:
    """Return the row's outer and inner index, its request, that request's queries from the row on
    (0 or less for padding), and where its keys start if they are packed. `lanes` is an arange."""
    requests, tokens = restored(batch.requests), restored(batch.queries.capacity)
    outer, inner = row // tokens, row % tokens
    request, first_row, first_key = outer, tl.cast(0, tl.int64), tl.cast(0, tl.int64)
    if batch.queries.packed:
        so_far = first_row
        for first in range(0, requests, lanes.shape[0]):
            some = first + lanes
            lens = length_of(batch.queries, some, some < requests)
            earlier = (so_far + tl.cumsum(lens, 0) <= inner) & (some < requests)
            so_far += tl.sum(lens)
            request += tl.sum(earlier.to(tl.int32))
            first_row += tl.sum(tl.where(earlier, lens, 0))
            if batch.keys.packed:
                first_key += tl.sum(_rows_for(batch.keys, length_of(batch.keys, some, earlier)))
    left = first_row + length_of(batch.queries, request, request < requests) - inner
    return outer, inner, request, left, first_key


@triton.jit
def first_query(batch: Batch, request: Value, lanes: Value) -> Value:
    """Return a packed request's first row, or -1 if it has none. Padding is a last request."""
    row, requests = tl.cast(0, tl.int64), restored(batch.requests)
    for first in range(0, request, lanes.shape[0]):
        row += tl.sum(length_of(batch.queries, first + lanes, first + lanes < request))
    length = length_of(batch.queries, request, request < requests)
    return tl.where((length > 0) | (request == requests), row, -1)


@triton.jit
def visible_keys(
    batch: Batch, outer: Value, inner: Value, request: Value, left: Value, first_key: Value
) -> Value:
    """Return the start and end of the keys that queries see, given what `find_query` returns."""
    start = 0 * left
    end = start + length_of(batch.keys, request, request < restored(batch.requests))
    if batch.causal:
        end -= left - 1
    end = _rows_for(batch.keys, end)
    if batch.window > 0:
        start = tl.maximum(end - batch.window, 0)
    if batch.keys.packed:
        end = tl.minimum(end, restored(batch.keys.capacity) - first_key)
    if batch.ranges is not None:
        start = tl.maximum(start, tl.load(at(batch.ranges, outer, inner, 0), left > 0, 0))
        end = tl.minimum(end, tl.load(at(batch.ranges, outer, inner, 1), left > 0, 0))
    sees = (left > 0) & (start < end)
    return tl.where(sees, start, 0).to(tl.int32), tl.where(sees, end, 0).to(tl.int32)


@triton.jit
def find_row(batch: Batch, row: Value) -> Value:
    """As `find_query`, with the visible keys' start and end in place of the queries left."""
    outer, inner, request, left, first_key = find_query(batch, row, tl.arange(0, REQUESTS_AT_ONCE))
    start, end = visible_keys(batch, outer, inner, request, left, first_key)
    return outer, inner, request, start, end, first_key


@triton.jit
def find_keys(keys: Side, request: Value, first_key: Value, positions: Value, mask: Value) -> Value:
    """Return the outer and inner index of positions, and `mask` less those on no page."""
    if keys.table is not None:
        outer = tl.load(at(keys.table, request, positions // keys.page_size.value), mask, -1)
        inner = positions % keys.page_size.value
        mask = (outer >= 0) & (outer < restored(keys.outer))
    elif keys.packed:
        outer, inner = 0 * positions, first_key + positions
    else:
        outer, inner = request + 0 * positions, positions
    return outer, inner, mask
