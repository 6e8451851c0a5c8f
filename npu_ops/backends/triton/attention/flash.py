"""Sparse flash attention. A program takes some heads of one query, and a span of its selection."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from npu_ops.backends.triton.dependent_launch import wait_for_previous_kernel
from npu_ops.backends.triton.microscaling import load_scale
from npu_ops.backends.triton.numbers import dot, load_float, narrowed, store_float, widened
from npu_ops.backends.triton.rows import Batch, find_keys, find_row
from npu_ops.backends.triton.views import Value, View, at, restored

LOG2_OF_E = tl.constexpr(math.log2(math.e))
# The least peak of a query that has keys. Only one that has none keeps a peak of -inf.
LEAST_PEAK = tl.constexpr(-3.4028234663852886e38)


class Rows(NamedTuple):
    items: View | None
    scales: View | None
    width: tl.constexpr
    chunk: tl.constexpr
    group_width: tl.constexpr


class Results(NamedTuple):
    out: View
    lse: View | None
    max_logits: View | None
    sinks: View | None
    width: tl.constexpr


@triton.jit
def load_rows(
    rows: Rows,
    outer: Value,
    inner: Value,
    head: Value,
    mask: Value,
    dtype: tl.constexpr,
    SKIPPED: tl.constexpr = 0,
) -> Value:
    """Take indices and a mask that broadcast to [n, 1], and return a tuple of [n, chunk].

    The first chunk starts with SKIPPED zeros.
    """
    chunks = ()
    for first in tl.static_range(-SKIPPED, rows.width, rows.chunk):
        channels = first + tl.arange(0, rows.chunk)[None, :]
        in_row = mask & (channels < rows.width)
        if first < 0:
            in_row &= channels >= 0
        x = tl.load(at(rows.items, outer, inner, head, channels), in_row, other=0.0)
        if rows.scales is not None:
            if rows.group_width % rows.chunk == 0 or rows.group_width == rows.width:
                scale = load_scale(rows.scales, outer, inner, head, first // rows.group_width, mask)
            else:
                groups = channels // rows.group_width
                scale = load_scale(rows.scales, outer, inner, head, groups, in_row)
            x = narrowed(widened(x) * scale, dtype)
        elif x.dtype != dtype:
            x = narrowed(widened(x), dtype)
        chunks += (x,)
    return chunks


@triton.jit
def products(queries: Value, keys: Value, total: Value) -> Value:
    for i in tl.static_range(len(keys)):
        total = dot(queries[i], tl.trans(keys[i]), total)
    return total


@triton.jit
def weigh(logits: Value, highest: Value, peak: Value, total: Value) -> Value:
    """Return a tile's weights, the decay of the earlier ones, and the new peak and total."""
    earlier_peak, peak = peak, tl.maximum(peak, highest)
    base = tl.where(peak == -float("inf"), 0.0, peak)
    weights, decay = tl.exp2(logits - base[:, None]), tl.exp2(earlier_peak - base)
    total = total * decay + tl.sum(weights, 1)
    return weights, decay, peak, total


@triton.jit
def no_sums(value: Rows, HEADS: tl.constexpr) -> Value:
    sums = ()
    for _channel in tl.static_range(0, value.width, value.chunk):
        sums += (tl.zeros([HEADS, value.chunk], tl.float32),)
    return sums


@triton.jit
def add_values(sums: Value, decay: Value, weights: Value, values: Value) -> Value:
    added = ()
    for i in tl.static_range(len(sums)):
        added += (dot(weights, values[i], sums[i] * decay[:, None]),)
    return added


@triton.jit
def store_span(
    partials: Value, heads: Value, real: Value, state: Value, LANES: tl.constexpr
) -> None:
    """Leave what `finish` takes for `merge`. `heads` counts those of the earlier rows too."""
    partial_sums, partial_weights = partials
    peak, total, sums = state
    place = heads * tl.num_programs(1) + tl.program_id(1)
    tl.store(partial_weights + 2 * place, peak, real)
    tl.store(partial_weights + 2 * place + 1, total, real)
    for i in tl.static_range(len(sums)):
        channels = i * sums[i].shape[1] + tl.arange(0, sums[i].shape[1])[None, :]
        tl.store(partial_sums + place[:, None] * LANES + channels, sums[i], real[:, None])


@triton.jit
def finish(
    results: Results,
    outer: Value,
    inner: Value,
    heads: Value,
    real: Value,
    peak: Value,
    total: Value,
    sums: Value,
) -> None:
    """`peak` is in powers of two, `total` is relative to it, and `sums` is a tuple of chunks."""
    if results.lse is not None:
        tl.store(at(results.lse, outer, inner, heads), (peak + tl.log2(total)) / LOG2_OF_E, real)
    if results.max_logits is not None:
        largest = tl.where(total == 0, -float("inf"), peak / LOG2_OF_E)
        tl.store(at(results.max_logits, outer, inner, heads), largest, real)
    no_share = tl.where(peak == -float("inf"), 0.0, float("nan"))
    empty = total == 0
    if results.sinks is not None:
        total += tl.exp2(load_float(at(results.sinks, heads), real) * LOG2_OF_E - peak)
    share = tl.where(empty, no_share, 1 / total)[:, None]
    for i in tl.static_range(len(sums)):
        channels = i * sums[i].shape[1] + tl.arange(0, sums[i].shape[1])[None, :]
        address = at(results.out, outer, inner, heads[:, None], channels)
        store_float(address, sums[i] * share, real[:, None] & (channels < results.width))


@triton.jit
def attend(
    batch: Batch,
    query: Rows,
    query_rope: Rows,
    key: Rows,
    key_rope: Rows,
    value: Rows,
    indices: View,
    results: Results,
    partial_sums: Value,
    partial_weights: Value,
    scale: Value,
    k: Value,
    span: Value,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    LANES: tl.constexpr,
    VALUE_IS_KEY: tl.constexpr,
    dtype: tl.constexpr,
) -> None:
    """With partial results, `merge` finishes."""
    blocks: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    block, rest = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    kv_head, row = rest % KV_HEADS, rest // KV_HEADS
    outer, inner, request, _, end, first_key = find_row(batch, row)
    member = block * HEADS + tl.arange(0, HEADS)
    heads, real = kv_head * GROUP + member, member < GROUP
    query_tile = load_rows(query, outer, inner, heads[:, None], real[:, None], dtype)
    if query_rope.items is not None:
        rope_tile = load_rows(query_rope, outer, inner, heads[:, None], real[:, None], dtype)

    peak, total = tl.full([HEADS], -float("inf"), tl.float32), tl.zeros([HEADS], tl.float32)
    sums = no_sums(value, HEADS)
    start = tl.program_id(1) * restored(span)
    stop = tl.where(end > 0, tl.minimum(start + restored(span), restored(k)), 0)
    for first in range(start, stop, KEYS):
        columns = first + tl.arange(0, KEYS)
        positions = tl.load(at(indices, outer, inner, kv_head, columns), columns < stop, -1)
        seen = (positions >= 0) & (positions < end)
        page, slot, seen = find_keys(batch.keys, request, first_key, positions.to(tl.int32), seen)
        keys = load_rows(key, page[:, None], slot[:, None], kv_head, seen[:, None], dtype)
        logits = products(query_tile, keys, tl.zeros([HEADS, KEYS], tl.float32))
        if key_rope.items is not None:
            ropes = load_rows(key_rope, page[:, None], slot[:, None], kv_head, seen[:, None], dtype)
            logits = products(rope_tile, ropes, logits)
        logits = tl.where(seen[None, :], logits * (scale * LOG2_OF_E), -float("inf"))

        floor = tl.where(seen, LEAST_PEAK, -float("inf"))[None, :]
        highest = tl.max(tl.maximum(logits, floor), 1)
        weights, decay, peak, total = weigh(logits, highest, peak, total)
        if not VALUE_IS_KEY:
            keys = load_rows(value, page[:, None], slot[:, None], kv_head, seen[:, None], dtype)
        sums = add_values(sums, decay, narrowed(weights, dtype), keys)

    if partial_sums is None:
        finish(results, outer, inner, heads, real, peak, total, sums)
    else:
        place = row.to(tl.int64) * KV_HEADS * GROUP + heads
        store_span((partial_sums, partial_weights), place, real, (peak, total, sums), LANES)


@triton.jit
def merge(
    results: Results,
    partial_sums: Value,
    partial_weights: Value,
    tokens: Value,
    first_row: Value,
    spans: Value,
    HEADS: tl.constexpr,
    SPANS: tl.constexpr,
    LANES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    row = restored(first_row) + tl.program_id(0) // HEADS
    head = tl.program_id(0) % HEADS + tl.arange(0, 1)
    real = tl.arange(0, SPANS) < restored(spans)
    places = tl.program_id(0) * restored(spans) + tl.arange(0, SPANS)
    peaks = tl.load(partial_weights + 2 * places, real, -float("inf"))
    peak = tl.max(peaks, 0, keep_dims=True)
    shares = tl.exp2(peaks - tl.where(peak == -float("inf"), 0.0, peak))
    total = tl.sum(shares * tl.load(partial_weights + 2 * places + 1, real, 0.0), 0, keep_dims=True)
    channels = tl.arange(0, LANES)[None, :]
    parts = tl.load(
        partial_sums + places[:, None] * LANES + channels,
        real[:, None] & (channels < results.width),
        0.0,
    )
    sums = tl.sum(parts * shares[:, None], 0, keep_dims=True)
    finish(
        results,
        row // restored(tokens),
        row % restored(tokens),
        head,
        head >= 0,
        peak,
        total,
        (sums,),
    )
