"""The indexer's scores. A program takes a span of one row's keys, a tile at a time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from npu_ops._core.constraints import Sizes, first_reason, unsupported
from npu_ops.backends.interface import kernel, upcast_fp8
from npu_ops.backends.triton import views
from npu_ops.backends.triton.dependent_launch import dependent_launch, wait_for_previous_kernel
from npu_ops.backends.triton.indexer import topk
from npu_ops.backends.triton.indexer.topk import ABSENT_BITS
from npu_ops.backends.triton.numbers import NAN_BITS, bits_of, dot, from_bits, load_float
from npu_ops.backends.triton.rows import Batch, batch_of, find_keys, find_row
from npu_ops.backends.triton.runtime import gpu_of
from npu_ops.backends.triton.views import Value, View, at, ceil_div, padded, restored, unspecialised
from npu_ops.ops.indexer.calls import INDEXER_OPTIONS, SELECTING_OPS, IndexerCall, IndexerInputs

_LONGEST_SPAN = 1024  # keys; short enough that ragged requests balance
_SHORTEST_SPAN = tl.constexpr(2)  # tiles
_MOST_SPANS = 65535  # a grid's second axis


@triton.jit
def _score(
    batch: Batch,
    query: View,
    key: View,
    weights: View,
    query_scale: View | None,
    key_scale: View | None,
    scores: Value,
    ranges: Value,
    first_row: Value,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    ASCEND_ROUNDING: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """With `ranges`, leaves each row's there for selection, and writes no score outside it."""
    wait_for_previous_kernel(PDL)
    row, capacity = tl.program_id(0), restored(batch.keys.capacity)
    outer, inner, request, start, end, first_key = find_row(batch, restored(first_row) + row)
    scores += row.to(tl.int64) * capacity
    part, parts, lanes = tl.program_id(1), tl.num_programs(1), tl.arange(0, TILE)
    span = tl.maximum(tl.cdiv(tl.cdiv(end, TILE) - start // TILE, parts), _SHORTEST_SPAN) * TILE
    first_tile = start // TILE * TILE + part * span
    stop = tl.minimum(first_tile + span, end)
    if ranges is None:
        hidden = capacity - (end - start)
        for first in range(part * TILE, hidden, parts * TILE):
            some = first + lanes
            tl.store(
                scores + tl.where(some < start, some, some + (end - start)),
                -float("inf"),
                some < hidden,
            )
    elif part == 0:
        tl.store(ranges + 2 * row, start)
        tl.store(ranges + 2 * row + 1, end)
    if first_tile >= stop:
        return

    heads, channels = tl.arange(0, PADDED_HEADS), tl.arange(0, PADDED_WIDTH)[None, :]
    in_query = (heads < HEADS)[:, None] & (channels < WIDTH)
    query_tile = tl.load(at(query, outer, inner, heads[:, None], channels), in_query, other=0.0)
    factors = load_float(at(weights, outer, inner, heads), heads < HEADS)
    if query_scale is not None:
        factors *= load_float(at(query_scale, outer, inner, heads), heads < HEADS)
    if ASCEND_ROUNDING:
        factors = factors.to(tl.float16).to(tl.float32) * 2048

    for first in range(first_tile, stop, TILE):
        positions = first + lanes
        seen = (positions >= start) & (positions < end)
        if batch.keys.page_size % TILE == 0:  # the tile lies together
            page, slot, paged = find_keys(batch.keys, request, first_key, first, True)
            page = page + 0 * lanes
            slot = slot + lanes
            present = seen & (lanes < tl.where(paged, TILE, 0))
        else:
            page, slot, present = find_keys(batch.keys, request, first_key, positions, seen)
        address = at(key, page[:, None], slot[:, None], 0, channels)
        keys = tl.load(address, present[:, None] & (channels < WIDTH), other=0.0)
        if key_scale is not None:
            scales = load_float(at(key_scale, page, slot), present)
        dots = dot(keys, tl.trans(query_tile))
        if dots.dtype == tl.int32:
            active = tl.maximum(dots, 0).to(tl.float32)
        else:
            active = tl.maximum(dots, 0.0, propagate_nan=tl.PropagateNan.ALL)
            active = tl.where(heads[None, :] < HEADS, active, 0.0)
        if ASCEND_ROUNDING:
            active = (active * (1 / 2048)).to(tl.float16).to(tl.float32)
        score = tl.sum(active * factors[None, :], 1)
        if key_scale is not None:
            score *= scales
        score = tl.where(score == 0, 0.0, score)
        if ranges is None:
            score = tl.where(present, score, -float("inf"))
        else:
            score = from_bits(
                tl.where(present, tl.where(score == score, bits_of(score), NAN_BITS), ABSENT_BITS)
            )
        tl.store(scores + positions, score, seen)


def _unsupported_reason(call: IndexerCall) -> str | None:
    _, _, heads, width = call.inputs.query.shape
    return first_reason(
        unsupported("query's heads", heads, Sizes(128)),
        unsupported("query's channels", width, Sizes(min(256, 512 // call.inputs.query.itemsize))),
        None if call.indices is None else topk.unsupported_count(call.indices.shape[-1]),
    )


@kernel(
    *SELECTING_OPS,
    "lightning_indexer_scores",
    supports=INDEXER_OPTIONS | {"causal", "key_ranges", "return_scores"},
    unsupported_reason=_unsupported_reason,
)
def run(call: IndexerCall) -> None:
    inputs, batch = call.inputs, call.inputs.batch
    rows, capacity = batch.queries.outer * batch.queries.inner, batch.keys.capacity
    if call.has_no_work:
        call.select_nothing()
        return
    inputs = inputs._replace(
        weights=upcast_fp8(inputs.weights),
        query_scale=upcast_fp8(inputs.query_scale),
        key_scale=upcast_fp8(inputs.key_scale),
    )
    if call.indices is None:
        assert call.scores is not None
        _launch(inputs, 0, call.scores.view(rows, capacity), None)
        return
    k = call.indices.shape[-1]
    indices = call.indices.view(rows, k)
    kept = None if call.scores is None else call.scores.view(rows, k)
    for wave in topk.waves(rows, k, 4 * capacity):
        count = wave.stop - wave.start
        scores = indices.new_empty(count, capacity, dtype=torch.float32)
        ranges = indices.new_empty(count, 2)
        _launch(inputs, wave.start, scores, ranges)
        topk.select(
            scores, None, ranges, indices[wave], None if kept is None else kept[wave], call.sorted
        )


def _launch(inputs: IndexerInputs, first_row: int, scores: Tensor, ranges: Tensor | None) -> None:
    (rows, capacity), (_, _, heads, width) = scores.shape, inputs.query.shape
    padded_width = padded(width, 32)
    tile = min(64, 16384 // (padded_width * inputs.key.itemsize))
    filling = 4 * gpu_of(scores.device).multiprocessors // rows
    spans = max(
        min(filling, ceil_div(capacity, _SHORTEST_SPAN.value * tile)),
        ceil_div(capacity, _LONGEST_SPAN),
    )
    _score[rows, min(spans, _MOST_SPANS)](
        batch_of(inputs.batch),
        views.bulk_view(inputs.query),
        views.bulk_view(inputs.key),
        views.small_view(inputs.weights),
        views.small_view(inputs.query_scale),
        views.small_view(inputs.key_scale),
        scores,
        ranges,
        unspecialised(first_row),
        heads,
        width,
        padded(heads, 16),
        padded_width,
        tile,
        inputs.ascend_rounding,
        **dependent_launch(scores.device),
        num_warps=4,
        num_stages=5 if inputs.key.itemsize == 1 else 3,
    )
