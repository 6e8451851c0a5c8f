"""Sparse flash attention. A program takes some heads of one query, and a span of its selection."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from npu_ops.backends.calls.sparse import SparseCall
from npu_ops.backends.interface import readable
from npu_ops.backends.triton.numbers import dot, load_float, narrowed, store_float, widened
from npu_ops.backends.triton.rows import Batch, batch_of, find_keys, find_row
from npu_ops.backends.triton.runtime import gpu_of
from npu_ops.backends.triton.views import (
    Value,
    View,
    aligned,
    at,
    ceil_div,
    loose,
    padded,
    plain,
    varying,
)
from npu_ops.limits import Sizes, first_reason, why_not

OVERRIDE, CHUNK, FLAG, WAVES = None, 128, 0, 1
_LOG2_OF_E = tl.constexpr(math.log2(math.e))
_MOST_SPANS = 32


class _Rows(NamedTuple):
    items: View | None
    scales: View | None
    width: tl.constexpr
    chunk: tl.constexpr
    group_width: tl.constexpr


class _Results(NamedTuple):
    out: View
    lse: View | None
    sinks: View | None
    width: tl.constexpr


class _Tiling(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int


@triton.jit
def _load(
    rows: _Rows, outer: Value, inner: Value, head: Value, mask: Value, dtype: tl.constexpr
) -> Value:
    """Take indices and a mask that broadcast to [n, 1], and return a tuple of [n, chunk]."""
    chunks = ()
    for first in tl.static_range(0, rows.width, rows.chunk):
        channels = first + tl.arange(0, rows.chunk)[None, :]
        in_row = mask & (channels < rows.width)
        x = tl.load(at(rows.items, outer, inner, head, channels), in_row, other=0.0)
        if rows.scales is not None:
            if rows.group_width % rows.chunk == 0 or rows.group_width == rows.width:
                scale = load_float(
                    at(rows.scales, outer, inner, head, first // rows.group_width), mask
                )
            else:
                scale = load_float(
                    at(rows.scales, outer, inner, head, channels // rows.group_width), in_row
                )
            x = narrowed(widened(x) * scale, dtype)
        elif x.dtype != dtype:
            x = narrowed(widened(x), dtype)
        chunks += (x,)
    return chunks


@triton.jit
def _products(queries: Value, keys: Value, total: Value) -> Value:
    for i in tl.static_range(len(keys)):
        total = dot(queries[i], tl.trans(keys[i]), total)
    return total


@triton.jit
def _finish(
    results: _Results,
    outer: Value,
    inner: Value,
    heads: Value,
    real: Value,
    peak: Value,
    total: Value,
    sums: Value,
) -> None:
    """`peak` is in powers of two, `total` is the weights' sum beside it, and `sums` is chunks."""
    if results.lse is not None:
        tl.store(at(results.lse, outer, inner, heads), (peak + tl.log2(total)) / _LOG2_OF_E, real)
    empty = total == 0
    if results.sinks is not None:
        total += tl.exp2(load_float(at(results.sinks, heads), real) * _LOG2_OF_E - peak)
    share = tl.where(empty, 0.0, 1 / total)[:, None]
    for i in tl.static_range(len(sums)):
        channels = i * sums[i].shape[1] + tl.arange(0, sums[i].shape[1])[None, :]
        address = at(results.out, outer, inner, heads[:, None], channels)
        store_float(address, sums[i] * share, real[:, None] & (channels < results.width))


@triton.jit
def _attend(
    batch: Batch,
    query: _Rows,
    query_rope: _Rows,
    key: _Rows,
    key_rope: _Rows,
    value: _Rows,
    indices: View,
    results: _Results,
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
    FLAG: tl.constexpr,
) -> None:
    """With partial results, `_merge` finishes."""
    blocks: tl.constexpr = (GROUP + HEADS - 1) // HEADS
    block, rest = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    kv_head, row = rest % KV_HEADS, rest // KV_HEADS
    outer, inner, request, _, end, first_key = find_row(batch, row)
    member = block * HEADS + tl.arange(0, HEADS)
    heads, real = kv_head * GROUP + member, member < GROUP
    asked = _load(query, outer, inner, heads[:, None], real[:, None], dtype)
    if query_rope.items is not None:
        asked_rope = _load(query_rope, outer, inner, heads[:, None], real[:, None], dtype)

    peak, total = tl.full([HEADS], -float("inf"), tl.float32), tl.zeros([HEADS], tl.float32)
    sums = ()
    for _channel in tl.static_range(0, value.width, value.chunk):
        sums += (tl.zeros([HEADS, value.chunk], tl.float32),)
    start = tl.program_id(1) * plain(span)
    stop = tl.where(end > 0, tl.minimum(start + plain(span), plain(k)), 0)
    for first in range(start, stop, KEYS):
        columns = first + tl.arange(0, KEYS)
        positions = tl.load(at(indices, outer, inner, kv_head, columns), columns < stop, -1)
        seen = (positions >= 0) & (positions < end)
        page, slot, seen = find_keys(batch.keys, request, first_key, positions.to(tl.int32), seen)
        keys = _load(key, page[:, None], slot[:, None], kv_head, seen[:, None], dtype)
        logits = _products(asked, keys, tl.zeros([HEADS, KEYS], tl.float32))
        if key_rope.items is not None:
            ropes = _load(key_rope, page[:, None], slot[:, None], kv_head, seen[:, None], dtype)
            logits = _products(asked_rope, ropes, logits)
        if FLAG & 1:
            ahead = columns + (FLAG >> 1) * KEYS
            later = tl.load(at(indices, outer, inner, kv_head, ahead), ahead < stop, -1)
            p2, s2, m2 = find_keys(
                batch.keys, request, first_key, later.to(tl.int32), (later >= 0) & (later < end)
            )
            address = at(
                key.items,
                tl.where(m2, p2, 0)[:, None],
                s2[:, None] * m2[:, None],
                kv_head,
                tl.arange(0, 8)[None, :] * 64,
            )
            tl.inline_asm_elementwise(
                "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [address], tl.int32, False, 1
            )
        logits = tl.where(seen[None, :], logits * (scale * _LOG2_OF_E), -float("inf"))

        earlier_peak, peak = peak, tl.maximum(peak, tl.max(logits, 1))
        base = tl.where(peak == -float("inf"), 0.0, peak)
        weights, decay = tl.exp2(logits - base[:, None]), tl.exp2(earlier_peak - base)
        total = total * decay + tl.sum(weights, 1)
        if not VALUE_IS_KEY:
            keys = _load(value, page[:, None], slot[:, None], kv_head, seen[:, None], dtype)
        weights, added = narrowed(weights, dtype), ()
        for i in tl.static_range(len(sums)):
            added += (dot(weights, keys[i], sums[i] * decay[:, None]),)
        sums = added

    if partial_sums is None:
        _finish(results, outer, inner, heads, real, peak, total, sums)
    else:
        place = (row * KV_HEADS * GROUP + heads) * tl.num_programs(1) + tl.program_id(1)
        tl.store(partial_weights + 2 * place, peak, real)
        tl.store(partial_weights + 2 * place + 1, total, real)
        for i in tl.static_range(len(sums)):
            channels = i * value.chunk + tl.arange(0, value.chunk)[None, :]
            tl.store(partial_sums + place[:, None] * LANES + channels, sums[i], real[:, None])


@triton.jit
def _merge(
    results: _Results,
    partial_sums: Value,
    partial_weights: Value,
    tokens: Value,
    spans: Value,
    HEADS: tl.constexpr,
    SPANS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS + tl.arange(0, 1)
    real = tl.arange(0, SPANS) < plain(spans)
    places = tl.program_id(0) * plain(spans) + tl.arange(0, SPANS)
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
    _finish(
        results, row // plain(tokens), row % plain(tokens), head, head >= 0, peak, total, (sums,)
    )


def refusal(call: SparseCall) -> str | None:
    call = _with_rope_split_off(call)
    return first_reason(
        why_not("query's channels", call.query.shape[3], Sizes(512)),
        why_not("value's channels", call.value.shape[3], Sizes(512)),
        None
        if call.query_rope is None
        else why_not("query_rope's channels", call.query_rope.shape[3], Sizes(128)),
    )


def run(call: SparseCall) -> None:
    if call.has_no_work:
        call.attend_to_nothing()
        return
    call = _with_rope_split_off(call)
    (outer, inner, heads, _), (_, _, kv_heads, k) = call.query.shape, call.indices.shape
    floats = {
        x.dtype
        for x in (call.query, call.query_rope, call.key, call.key_rope, call.value)
        if x is not None and x.itemsize > 1
    }
    dtype = call.query.dtype if len(floats) == 1 else torch.float32
    group, lanes, tiling = heads // kv_heads, padded(call.value.shape[3], 16), _tiling(call, dtype)
    programs = outer * inner * kv_heads * ceil_div(group, tiling.heads)
    spans = max(1, min(_MOST_SPANS, WAVES * gpu_of(call.device).multiprocessors // programs))
    span = ceil_div(ceil_div(k, spans), tiling.keys) * tiling.keys
    spans = ceil_div(k, span)

    partials: tuple[Tensor | None, ...] = None, None
    if spans > 1:
        partials = tuple(
            call.out.new_empty(outer * inner * heads * spans, n, dtype=torch.float32)
            for n in (lanes, 2)
        )
    results = _Results(
        aligned(call.out), loose(call.lse), loose(call.sinks), tl.constexpr(call.value.shape[3])
    )
    _attend[programs, spans](
        batch_of(call.batch),
        _rows(call.query),
        _rows(call.query_rope),
        _rows(call.key, call.key_scale),
        _rows(call.key_rope),
        _rows(call.value, call.value_scale),
        loose(call.indices),
        results,
        *partials,
        call.scale,
        varying(k),
        varying(span),
        kv_heads,
        group,
        tiling.heads,
        tiling.keys,
        lanes,
        call.value_is_key,
        getattr(tl, str(dtype).removeprefix("torch.")),
        FLAG,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if spans > 1:
        _merge[(outer * inner * heads,)](
            results, *partials, varying(inner), varying(spans), heads, _MOST_SPANS, lanes
        )


def _rows(items: Tensor | None, scales: Tensor | None = None) -> _Rows:
    width = 0 if items is None else items.shape[3]
    sizes = (
        width,
        min(CHUNK, padded(width, 16)),
        width // (1 if scales is None else scales.shape[3]),
    )
    return _Rows(aligned(items), loose(readable(scales)), *map(tl.constexpr, sizes))


def _with_rope_split_off(call: SparseCall) -> SparseCall:
    """A key of 512 + 64 channels in one tensor would otherwise be padded to 1024."""
    width = call.query.shape[3]
    if (
        call.query_rope is not None
        or call.key_scale is not None
        or width <= 64
        or width == padded(width)
    ):
        return call
    (query, query_rope), (key, key_rope) = (
        x.split(padded(width) // 2, 3) for x in (call.query, call.key)
    )
    return (
        call
        if query_rope.shape[3] > 128
        else call._replace(query=query, query_rope=query_rope, key=key, key_rope=key_rope)
    )


def _tiling(call: SparseCall, dtype: torch.dtype) -> _Tiling:
    """The largest tiles whose queries, and two stages of rows, fit in shared memory."""
    if OVERRIDE:
        return OVERRIDE
    asked = sum(padded(x.shape[3], 16) for x in (call.query, call.query_rope) if x is not None)
    lanes = padded(call.value.shape[3], 16)
    stored = asked + (0 if call.value_is_key else lanes)
    room = (gpu_of(call.device).shared_bytes - (10 << 10)) // dtype.itemsize
    heads = min(
        padded(call.query.shape[2] // call.key.shape[2], 16), 16 if dtype == torch.float32 else 64
    )
    keys = 16 if dtype == torch.float32 else 64
    while heads * asked + 2 * keys * stored > room and max(heads, keys) > 16:
        heads, keys = (heads, keys // 2) if keys >= heads else (heads // 2, keys)
    fits = heads * asked + 2 * keys * stored <= room
    return _Tiling(
        heads, keys, 8 if heads * lanes > 16384 else 4, 2 if fits and dtype != torch.float32 else 1
    )
