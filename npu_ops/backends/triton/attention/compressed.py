"""compressed_attention: flash attention over the tiles that listing.py finds in two caches.

A program takes some heads of one query, and an equal share of the tiles that the query really has.
One loop serves both caches, so that its loads stay ahead where the first ends.
"""

import torch
import triton
import triton.language as tl

from npu_ops._core.constraints import Sizes, unsupported
from npu_ops.backends.interface import kernel
from npu_ops.backends.triton.attention import flash, listing, planning
from npu_ops.backends.triton.attention.flash import LEAST_PEAK, LOG2_OF_E, Results, Rows, load_rows
from npu_ops.backends.triton.attention.listing import Lists, selection_of
from npu_ops.backends.triton.attention.planning import Tiling, rows_of
from npu_ops.backends.triton.dependent_launch import dependent_launch, wait_for_previous_kernel
from npu_ops.backends.triton.launch_cache import launch, scratch
from npu_ops.backends.triton.microscaling import scales_to_load
from npu_ops.backends.triton.numbers import narrowed
from npu_ops.backends.triton.runtime import gpu_of
from npu_ops.backends.triton.views import (
    Value,
    View,
    bulk_view,
    ceil_div,
    padded,
    restored,
    small_view,
    unspecialised,
)
from npu_ops.ops.attention.calls import COMPRESSED_OPTIONS, CompressedCall
from npu_ops.ops.kv_cache.calls import StoredRows

_WAVE_BYTES, _PACKED_CHUNK = 256 << 20, 64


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
def _attend(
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


def _unsupported_reason(call: CompressedCall) -> str | None:
    return unsupported("query's channels", call.query.shape[3], Sizes(512))


@kernel("compressed_attention", supports=COMPRESSED_OPTIONS, unsupported_reason=_unsupported_reason)
def run(call: CompressedCall) -> None:
    if call.has_no_work:
        call.attend_to_nothing()
        return
    (outer, inner, heads, width), device, sources = call.query.shape, call.device, call.sources
    first, second = sources[0], sources[-1]
    dtype = planning.product_dtype(call.query, (first.rows.values, first.rows.rope))
    lanes, tiling = padded(width, 16), _tiling(call, dtype)
    selections = selection_of(first), selection_of(second, exists=len(sources) > 1)
    # One wide product needs the fewest waits, but in float32 it would not fit in registers.
    query = rows_of(call.query) if dtype == torch.float32 else rows_of(call.query, None, lanes)
    rows = query, *_caches(first.rows, second.rows, query.chunk.value)
    lse, sinks = small_view(call.lse), small_view(call.sinks)
    results = Results(bulk_view(call.out), lse, None, sinks, tl.constexpr(width))

    tiles = [ceil_div(x.most_rows, tiling.keys) for x in sources]
    columns, queries = sum(tiles) * tiling.keys, outer * inner
    wave = min(queries, max(1, _WAVE_BYTES // (8 * columns)))
    places = scratch((wave, columns), torch.int64, device)
    gaps, used = (scratch((wave, n), torch.int32, device) for n in (sum(tiles), 2))
    options = dependent_launch(device)
    for start in range(0, queries, wave):
        own = range(start, min(start + wave, queries))
        sizes = unspecialised(start), unspecialised(sum(tiles)), unspecialised(tiles[0])
        lists = Lists(places, gaps, used, *sizes, tl.constexpr(tiling.keys))
        launch(listing.list_rows, (len(own), 2), *selections, lists, num_warps=8, **options)
        blocks = ceil_div(heads, tiling.heads)
        split = planning.split_keys(call.out, own, blocks, columns, tiling.keys)
        launch(
            _attend,
            split.grid,
            *rows,
            lists,
            results,
            *split.partials,
            call.scale,
            unspecialised(inner),
            heads,
            tiling.heads,
            lanes,
            planning.in_triton(dtype),
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **options,
        )
        planning.merge_spans(call.out, results, split)


def _caches(first: StoredRows, second: StoredRows, chunk: int) -> list[Rows]:
    """Return each one's values and rope. Floats come in the query's chunks, ready for a product."""
    chunk = chunk if first.scales is None else min(chunk, _PACKED_CHUNK)
    # The kernel chooses between their addresses, which must then be of one type.
    views = [scales_to_load(x.scales) for x in (first, second)]
    as_bytes = len({x.base.dtype for x in views if x is not None}) > 1
    parts = []
    for values, scales, rope in (first, second):
        parts.append(rows_of(values, scales)._replace(scales=scales_to_load(scales, as_bytes)))
        parts.append(rows_of(rope))
    return [part._replace(chunk=tl.constexpr(chunk)) for part in parts]


def _tiling(call: CompressedCall, dtype: torch.dtype) -> Tiling:
    """The largest tiles for which shared memory holds the queries and two tiles on their way.

    Packed rows also need a tile to be dequantised into. They take five stages, since with three
    Triton would start each tile's loads only as the tile before it ends.
    """
    stored, (_, _, heads, width) = call.sources[0].rows, call.query.shape
    lanes, keys = padded(width, 16), 16 if dtype == torch.float32 else 64
    heads, row_bytes, stages = min(padded(heads, 16), keys), 2 * lanes * dtype.itemsize, 3
    if stored.scales is not None:
        groups = stored.scales.shape[3]
        parts = (x for x in (stored.values, stored.rope) if x is not None)
        loaded = sum(
            ceil_div(x.shape[3], _PACKED_CHUNK) * _PACKED_CHUNK * x.itemsize for x in parts
        )
        row_bytes = lanes * dtype.itemsize + 2 * (loaded + 4 * groups)
        in_whole_chunks = stored.value_width // groups % _PACKED_CHUNK == 0
        stages = 5 if in_whole_chunks else 1

    def fits() -> bool:
        needed = heads * (lanes + keys) * dtype.itemsize + keys * row_bytes
        return needed + (4 << 10) <= gpu_of(call.device).shared_bytes

    while not fits() and max(heads, keys) > 16:
        heads, keys = (heads, keys // 2) if keys >= heads else (heads // 2, keys)
    stages = stages if fits() and dtype != torch.float32 else 1
    return Tiling(heads, keys, 8 if heads * lanes >= 16384 else 4, stages)
