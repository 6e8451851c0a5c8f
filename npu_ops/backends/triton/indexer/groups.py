"""What the two scoring kernels share. A program takes a *group* of neighbouring queries, and a span
of their keys. Queries of one request share each tile of keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from npu_ops.backends.triton.indexer.ranks import ABSENT_BITS, INT32_MAX
from npu_ops.backends.triton.microscaling import load_mxfp4
from npu_ops.backends.triton.numbers import NAN_BITS, bits_of, from_bits, load_float
from npu_ops.backends.triton.rows import Batch, find_keys, find_query, first_query, visible_keys
from npu_ops.backends.triton.views import Value, View, at, restored

_SHORTEST_SPAN = tl.constexpr(2)  # tiles


class Operands(NamedTuple):
    """Triton 3.6 loses the constants of nested tuples unless the last field is a constant too."""

    query: View
    key: View
    weights: View
    query_scale: View | None
    key_scale: View | None
    rounding: tl.constexpr


class Form(NamedTuple):
    heads: tl.constexpr
    width: tl.constexpr
    padded_heads: tl.constexpr
    padded_width: tl.constexpr
    tile: tl.constexpr  # keys
    tokens: tl.constexpr  # in a group
    is_mxfp4: tl.constexpr


class Wave(NamedTuple):
    """The rows of one launch, in unspecialised integers."""

    first_row: int
    rows: int
    all_taken: int  # the scores of a row with no more keys than this are not needed


@triton.jit
def _own_rows(batch: Batch, form: Form, first_row: Value, rows: Value, lanes: Value) -> Value:
    """Return the first row of this program's group, and the most rows that the group can have.

    A launch is whole requests, or part of one. Packed requests may start within a group, so there
    each request has one more program, for the rest of such a group.
    """
    group: tl.constexpr = form.tokens
    tokens = tl.minimum(restored(batch.queries.capacity), rows)
    offset = tl.program_id(0) % tl.cdiv(tokens, group) * group
    row = tl.program_id(0) // tl.cdiv(tokens, group) * tokens + offset
    most = tl.minimum(group, tokens - offset)
    if batch.queries.packed and group > 1:  # noqa: SIM102 (this one is decided when compiling)
        if row >= rows:
            start = first_query(batch, tl.program_id(0) - tl.cdiv(rows, group), lanes) - first_row
            row = tl.where((start > 0) & (start < rows), start, 0).to(tl.int32)
            most = tl.minimum((group - row % group) % group, rows - row)
    return row, most


@triton.jit
def _mark_present(batch: Batch, place: Value, bounds: Value, keys: Value, lanes: Value) -> None:
    """Give every key the same score, unless it is on no page."""
    _, _, request, first_key, scores = place
    start, first_tile, stop = keys
    for first in range(first_tile, stop, lanes.shape[0]):
        positions = first + lanes
        seen = (positions >= start) & (positions < stop)
        present = find_keys(batch.keys, request, first_key, positions, seen)[2]
        marks = from_bits(tl.where(present, 0, ABSENT_BITS))
        for i in tl.static_range(len(bounds)):
            own = seen & (positions >= bounds[i][0]) & (positions < bounds[i][1])
            tl.store(
                scores + i * restored(batch.keys.capacity).to(tl.int64) + positions, marks, own
            )


@triton.jit
def plan(batch: Batch, form: Form, scores: Value, ranges: Value, wave: Wave, lanes: Value) -> Value:
    """Return the group's place, its number of rows, their ranges, and this program's keys.

    With `ranges`, leave each row's there for selection. Otherwise give -inf to the keys outside it.
    """
    first_row = restored(wave.first_row)
    row, most = _own_rows(batch, form, first_row, restored(wave.rows), lanes)
    outer, inner, request, left, first_key = find_query(batch, first_row + row, lanes)
    count = most
    if batch.queries.packed:  # the group ends with its request
        count = tl.where(left > 0, tl.minimum(left, most), most).to(tl.int32)
    capacity, part, parts = restored(batch.keys.capacity), tl.program_id(1), tl.num_programs(1)
    scores += row.to(tl.int64) * capacity
    start, end, bounds = tl.cast(INT32_MAX, tl.int32), tl.cast(0, tl.int32), ()
    for i in tl.static_range(form.tokens):
        own_left = tl.where(i < count, left - i, 0)
        own_start, own_end = visible_keys(batch, outer, inner + i, request, own_left, first_key)
        start, end = (
            tl.where(own_end > 0, tl.minimum(start, own_start), start),
            tl.maximum(end, own_end),
        )
        bounds += ((own_start, own_end),)
        if ranges is None:
            hidden = tl.where(i < count, capacity - (own_end - own_start), 0)
            for first in range(part * lanes.shape[0], hidden, parts * lanes.shape[0]):
                some = first + lanes
                places = tl.where(some < own_start, some, some + (own_end - own_start))
                tl.store(scores + i * capacity.to(tl.int64) + places, -float("inf"), some < hidden)
        else:
            tl.store(ranges + 2 * (row + i), own_start, (part == 0) & (i < count))
            tl.store(ranges + 2 * (row + i) + 1, own_end, (part == 0) & (i < count))
    start = tl.minimum(start, end)
    tiles = tl.cdiv(end, form.tile) - start // form.tile.value
    span = tl.maximum(tl.cdiv(tiles, parts), _SHORTEST_SPAN) * form.tile
    first_tile = start // form.tile.value * form.tile + part * span
    place, stop = (outer, inner, request, first_key, scores), tl.minimum(first_tile + span, end)
    if ranges is not None:  # noqa: SIM102 (this one is decided when compiling)
        if end - start <= restored(wave.all_taken):
            _mark_present(batch, place, bounds, (start, first_tile, stop), lanes)
            stop = first_tile
    return place, count, bounds, (start, first_tile, stop)


@triton.jit
def bounds_of(bounds: Value, tokens: Value) -> Value:
    """Return the start and end of each of these tokens of the group."""
    starts, ends = 0 * tokens, 0 * tokens
    for i in tl.static_range(len(bounds)):
        starts, ends = (
            tl.where(tokens == i, bounds[i][0], starts),
            tl.where(tokens == i, bounds[i][1], ends),
        )
    return starts, ends


@triton.jit
def _heads_in(form: Form, count: Value, columns: Value) -> Value:
    """A product's columns are the heads of `count` tokens, side by side.

    Return each one's token and head, and whether it is more than padding.
    """
    tokens, heads = columns // form.padded_heads.value, columns % form.padded_heads.value
    return tokens, heads, (tokens < count) & (heads < form.heads)


@triton.jit
def load_queries(
    given: Operands,
    form: Form,
    outer: Value,
    inner: Value,
    count: Value,
    columns: Value,
    channels: Value,
) -> Value:
    """For MXFP4, `channels` counts words, and the result is that of `load_mxfp4`."""
    tokens, heads, real = _heads_in(form, count, columns)
    if form.is_mxfp4:
        row = outer, inner + tokens, heads, real
        queries = load_mxfp4(given.query, given.query_scale, *row, channels, form.width)
    else:
        real &= channels < form.width
        queries = tl.load(at(given.query, outer, inner + tokens, heads, channels), real, other=0.0)
    return queries


@triton.jit
def load_factors(
    given: Operands,
    form: Form,
    outer: Value,
    inner: Value,
    count: Value,
    columns: Value,
    IS_FP8: tl.constexpr,
) -> Value:
    tokens, heads, real = _heads_in(form, count, columns)
    factors = load_float(at(given.weights, outer, inner + tokens, heads), real)
    if given.query_scale is not None and not form.is_mxfp4:
        factors *= load_float(at(given.query_scale, outer, inner + tokens, heads), real)
    if given.rounding == "ascend":
        factors = factors.to(tl.float16).to(tl.float32) * 2048
    elif IS_FP8:
        factors *= 0.5  # for head_sums
    return factors


@triton.jit
def head_sums(
    given: Operands, form: Form, dots: Value, factors: Value, columns: Value, IS_FP8: tl.constexpr
) -> Value:
    """From [tile, columns] to [tile, tokens]."""
    if dots.dtype == tl.int32:
        active = tl.maximum(dots, 0).to(tl.float32)
    elif IS_FP8 and given.rounding != "ascend":
        active = dots + tl.abs(dots)  # at twice the rate of a maximum, and fp8 has no infinity
    else:
        active = tl.maximum(dots, 0.0, propagate_nan=tl.PropagateNan.ALL)
        if form.heads < form.padded_heads:  # an infinite key makes NaN of the padding
            active = tl.where(columns[None, :] % form.padded_heads.value < form.heads, active, 0.0)
    if given.rounding == "ascend":
        active = (active * (1 / 2048)).to(tl.float16).to(tl.float32)
    return tl.sum(
        tl.reshape(active * factors[None, :], [form.tile, form.tokens, form.padded_heads]), 2
    )


@triton.jit
def as_stored(scores: Value, present: Value, FOR_SELECTION: tl.constexpr) -> Value:
    """Mark the keys that are on no page."""
    scores = tl.where(scores == 0, 0.0, scores)
    if FOR_SELECTION:
        bits = tl.where(scores == scores, bits_of(scores), NAN_BITS)
        scores = from_bits(tl.where(present, bits, ABSENT_BITS))
    else:
        scores = tl.where(present, scores, -float("inf"))
    return scores
