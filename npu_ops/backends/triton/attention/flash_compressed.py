"""Portable flash attention over the tiles that listing.py finds in two caches.

A program takes some heads of one query, and an equal share of the tiles that the query really has.
One loop serves both caches, so that its loads stay ahead where the first ends.
"""

import triton
import triton.language as tl

from npu_ops.backends.triton.attention import flash
from npu_ops.backends.triton.attention.flash import LEAST_PEAK, LOG2_OF_E, Results, Rows, load_rows
from npu_ops.backends.triton.attention.listing import Lists
from npu_ops.backends.triton.dependent_launch import wait_for_previous_kernel
from npu_ops.backends.triton.numbers import narrowed
from npu_ops.backends.triton.views import Value, View, restored


@triton.jit
def _either(is_first: Value, first: View, second: View) -> Value:
    strides = ()
    for i in tl.static_range(4):
        strides += (tl.where(is_first, first.strides[i], second.strides[i]),)
    return View(tl.where(is_first, first.base, second.base), strides, first.is_unspecialised)


@triton.jit
def _load_either(
    is_first: Value,
    first: Rows,
    second: Rows,
    places: Value,
    dtype: tl.constexpr,
    SKIPPED: tl.constexpr,
) -> Value:
    return load_rows(
        Rows(
            _either(is_first, first.items, second.items),
            None if first.scales is None else _either(is_first, first.scales, second.scales),
            first.width,
            first.chunk,
            first.group_width,
        ),
        (places >> 32).to(tl.int32),
        places.to(tl.int32),
        0,
        places >= 0,
        dtype,
        SKIPPED,
    )


@triton.jit
def _followed_by(chunks: Value, more: Value, SHARED: tl.constexpr) -> Value:
    """The last of `chunks` gives its SHARED channels, if any, to the first of `more`."""
    if SHARED > 0:
        own = tl.arange(0, more[0].shape[1])[None, :] < SHARED
        joined = chunks[:-1] + (tl.where(own, chunks[len(chunks) - 1], more[0]),)  # noqa: RUF005
        joined += more[1:]
    else:
        joined = chunks + more
    return joined


@triton.jit
def _side_by_side(chunks: Value, COUNT: tl.constexpr) -> Value:
    """Join a power of two of chunks, the missing ones zeros. It moves no register."""
    if COUNT == 1:
        whole = chunks[0]
    else:
        left = _side_by_side(chunks[: COUNT // 2], COUNT // 2)
        right = tl.zeros_like(left)
        if len(chunks) > COUNT // 2:
            right = _side_by_side(chunks[COUNT // 2 :], COUNT // 2)
        pair = tl.permute(tl.join(left, right), (0, 2, 1))
        whole = tl.reshape(pair, [left.shape[0], 2 * left.shape[1]])
    return whole


@triton.jit
def attend(
    query: Rows,
    first: Rows,
    first_rope: Rows,
    second: Rows,
    second_rope: Rows,
    lists: Lists,
    results: Results,
    partial_sums: Value,
    partial_weights: Value,
    scale: Value,
    tokens: Value,
    ALL_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    LANES: tl.constexpr,
    dtype: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With partial results, `flash.merge` finishes."""
    blocks: tl.constexpr = (ALL_HEADS + HEADS - 1) // HEADS
    own, heads = tl.program_id(0) // blocks, tl.program_id(0) % blocks * HEADS + tl.arange(0, HEADS)
    row, real = restored(lists.first_row) + own, heads < ALL_HEADS
    outer, inner = row // restored(tokens), row % restored(tokens)
    # The previous kernel only makes the lists, so the query is ready before it ends.
    queries = load_rows(query, outer, inner, heads[:, None], real[:, None], dtype)
    wait_for_previous_kernel(PDL)
    in_first = tl.load(lists.used + 2 * own)
    in_both = in_first + tl.load(lists.used + 2 * own + 1)
    span, base = tl.cdiv(in_both, tl.num_programs(1)), own.to(tl.int64) * restored(lists.tiles)

    least = tl.where(in_both > 0, LEAST_PEAK, -float("inf"))
    peak, total = least + tl.zeros([HEADS], tl.float32), tl.zeros([HEADS], tl.float32)
    sums = flash.no_sums(query, HEADS)
    together: tl.constexpr = query.chunk // first.chunk
    shared: tl.constexpr = first.width % first.chunk
    for turn in range(tl.program_id(1) * span, tl.minimum((tl.program_id(1) + 1) * span, in_both)):
        is_first = turn < in_first
        tile = base + tl.where(is_first, turn, turn - in_first + restored(lists.second_tile))
        listed = lists.places + tile * lists.keys + tl.arange(0, lists.keys)
        places, has_gaps = tl.load(listed[:, None]), tl.load(lists.gaps + tile) != 0
        chunks = _load_either(is_first, first, second, places, dtype, 0)
        if first_rope.width > 0:
            rope = _load_either(is_first, first_rope, second_rope, places, dtype, shared)
            chunks = _followed_by(chunks, rope, shared)
        rows = ()
        for i in tl.static_range(0, len(chunks), together):
            rows += (_side_by_side(chunks[i : i + together], together),)
        logits = flash.products(queries, rows, tl.zeros([HEADS, lists.keys], tl.float32))
        logits *= scale * LOG2_OF_E
        # This branch also hides from Triton that one product feeds the other. Otherwise it would
        # have both warp groups compute all of the first, and run out of registers.
        if has_gaps:
            logits = tl.where(tl.load(listed)[None, :] >= 0, logits, -float("inf"))
        weights, decay, peak, total = flash.weigh(logits, tl.max(logits, 1), peak, total)
        sums = flash.add_values(sums, decay, narrowed(weights, dtype), rows)

    if partial_sums is None:
        flash.finish(results, outer, inner, heads, real, peak, total, sums)
    else:
        place, state = own.to(tl.int64) * ALL_HEADS + heads, (peak, total, sums)
        flash.store_span((partial_sums, partial_weights), place, real, state, LANES)
