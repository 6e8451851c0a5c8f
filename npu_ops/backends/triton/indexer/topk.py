"""Exact top-k. A score and its position form one 64-bit *key*, so no two keys of a row tie.

1. `_bound`: each of P programs finds a key that k / P of its own share reach.
2. `_collect`: the keys that reach the least of those bounds, at least k, become candidates.
3. `_repair`: in the rare row with too many, one program searches for a higher bound.
4. `ordering.write_best` sorts the candidates.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from npu_ops._core.constraints import first_reason, unsupported
from npu_ops.backends.interface import kernel
from npu_ops.backends.triton import views
from npu_ops.backends.triton.dependent_launch import dependent_launch, wait_for_previous_kernel
from npu_ops.backends.triton.indexer import ordering
from npu_ops.backends.triton.indexer.ordering import NO_KEY, key_of, paired, unkeyed
from npu_ops.backends.triton.numbers import bits_of, load_float
from npu_ops.backends.triton.runtime import gpu_of
from npu_ops.backends.triton.views import Value, View, at, ceil_div, padded, restored, unspecialised
from npu_ops.ops.indexer.calls import TopkCall

ABSENT_BITS = tl.constexpr(-1)  # the NaN that the indexer gives a key on no page
_MOST_K = 1 << 15  # ordering takes time in the square of k / its run
_WAVE_BYTES = 256 << 20
_SHARE, _COLUMNS = 128, 512  # a share bounds at most 128 keys, by the best of 512 columns
_CHUNK, _DEPTH = 2048, 16  # keys that a program collects from, and that a thread does
_SEGMENT = tl.constexpr(32)  # shares interleave this finely, so that each is like the whole row


class _Rows(NamedTuple):
    scores: Value
    row_stride: int
    item_stride: int
    size: int
    lengths: View | None
    ranges: Value  # the indexer's, which also marks absent keys


@triton.jit
def _range(rows: _Rows, row: Value) -> Value:
    start, end = tl.cast(0, tl.int32), restored(rows.size)
    if rows.ranges is not None:
        start, end = tl.load(rows.ranges + 2 * row), tl.load(rows.ranges + 2 * row + 1)
    elif rows.lengths is not None:
        end = tl.minimum(tl.maximum(tl.load(at(rows.lengths, row)), 0), end).to(tl.int32)
    return start, end


@triton.jit
def _scores(rows: _Rows, row: Value, positions: Value, end: Value) -> Value:
    first = rows.scores + row.to(tl.int64) * restored(rows.row_stride)
    return load_float(first + positions.to(tl.int64) * rows.item_stride, positions < end)


@triton.jit
def _present(rows: _Rows, scores: Value, positions: Value, end: Value) -> Value:
    present = positions < end
    if rows.ranges is not None:
        present &= bits_of(scores) != ABSENT_BITS
    return present


@triton.jit
def _keys(rows: _Rows, scores: Value, positions: Value, end: Value) -> Value:
    return tl.where(_present(rows, scores, positions, end), key_of(scores, positions), NO_KEY)


@triton.jit
def _between(low: Value, high: Value) -> Value:
    return (low >> 1) + (high >> 1) + ((low | high) & 1)


@triton.jit
def _bound(
    rows: _Rows,
    bounds: Value,
    counts: Value,
    wanted: Value,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    row, share, shares = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    start, end = _range(rows, row)
    columns, stride = tl.arange(0, COLUMNS), COLUMNS * shares
    positions = start + (columns // _SEGMENT * shares + share) * _SEGMENT + columns % _SEGMENT
    scores, found = tl.full([COLUMNS], float("nan"), tl.float32), positions
    for _first in range(start, end, DEPTH * stride):
        loaded = ()
        for i in tl.static_range(DEPTH):
            loaded += (_scores(rows, row, positions + i * stride, end),)
        for i in tl.static_range(DEPTH):
            better = ((loaded[i] > scores) | (scores != scores)) & (positions < end)
            scores, found = tl.where(better, loaded[i], scores), tl.where(better, positions, found)
            positions += stride
    best = _keys(rows, scores, found, end)

    # At least `wanted` of the columns' best reach `low`, and fewer than that pass `high`.
    reach, high = tl.sum((best > NO_KEY).to(tl.int32)), tl.max(best)
    low = tl.where(reach < restored(wanted), NO_KEY, tl.min(tl.where(best > NO_KEY, best, high)))
    while (low < high) & (reach > restored(wanted) + 1):
        middle = _between(low, high)
        count = tl.sum((best >= middle).to(tl.int32))
        enough = count >= restored(wanted)
        low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
        reach = tl.where(enough, count, reach)
    tl.store(bounds + row * shares + share, low)
    tl.store(counts + row, 0, share == 0)


@triton.jit
def _least_bound(bounds: Value, row: Value, shares: Value, MOST: tl.constexpr) -> Value:
    return tl.min(tl.load(bounds + row * shares + tl.minimum(tl.arange(0, MOST), shares - 1)))


@triton.jit
def _places(taken: Value, DEPTH: tl.constexpr) -> Value:
    """Number the taken keys from 0, a thread's own first, and return their count too."""
    ones = tl.reshape(taken.to(tl.int32), [DEPTH, taken.shape[0] // DEPTH])
    counts = tl.sum(ones, 0)
    places = tl.cumsum(ones, 0) + (tl.cumsum(counts, 0) - counts - 1)[None, :]
    return tl.reshape(places, taken.shape), tl.sum(counts)


@triton.jit
def _collect(
    rows: _Rows,
    bounds: Value,
    shares: Value,
    candidates: Value,
    counts: Value,
    chunks: Value,
    ROOM: tl.constexpr,
    MOST_SHARES: tl.constexpr,
    CHUNK: tl.constexpr,
    DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    row, chunk = tl.program_id(0) // restored(chunks), tl.program_id(0) % restored(chunks)
    start, end = _range(rows, row)
    first = start + chunk * CHUNK
    if first < end:
        positions = first + tl.arange(0, CHUNK)
        scores = _scores(rows, row, positions, end)
        floor, last = unkeyed(_least_bound(bounds, row, restored(shares), MOST_SHARES))
        # Floats compare faster than keys. NaN on either side passes, which only adds candidates.
        worse = (scores < floor) | ((scores == floor) & (positions > last))
        taken = ~worse & _present(rows, scores, positions, end)
        places, count = _places(taken, DEPTH)
        places += tl.atomic_add(counts + row, count, sem="relaxed")
        tl.store(
            candidates + row.to(tl.int64) * ROOM + places,
            paired(scores, positions),
            taken & (places < ROOM),
        )


@triton.jit
def _repair(
    rows: _Rows,
    candidates: Value,
    counts: Value,
    k: Value,
    ROOM: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    row = tl.program_id(0)
    reach = tl.load(counts + row)
    if reach > ROOM:
        start, end = _range(rows, row)
        low, high = tl.full([], NO_KEY + 1, tl.int64), tl.full([], ~NO_KEY, tl.int64)
        while (low < high) & (reach > ROOM):
            middle, hits = _between(low, high), tl.zeros([CHUNK], tl.int32)
            for first in range(start, end, CHUNK):
                positions = first + tl.arange(0, CHUNK)
                hits += (
                    _keys(rows, _scores(rows, row, positions, end), positions, end) >= middle
                ).to(tl.int32)
            count = tl.sum(hits)
            enough = count >= restored(k)
            low, high = tl.where(enough, middle, low), tl.where(enough, high, middle - 1)
            reach = tl.where(enough, count, reach)
        found = 0
        for first in range(start, end, CHUNK):
            positions = first + tl.arange(0, CHUNK)
            scores = _scores(rows, row, positions, end)
            taken = _keys(rows, scores, positions, end) >= low
            places, count = _places(taken, 8)
            places += found
            tl.store(
                candidates + row.to(tl.int64) * ROOM + places,
                paired(scores, positions),
                taken & (places < ROOM),
            )
            found += count
        tl.store(counts + row, found)


def unsupported_count(k: int) -> str | None:
    return None if k <= _MOST_K else f"it selects at most {_MOST_K} positions, not {k}"


def _unsupported_reason(call: TopkCall) -> str | None:
    return first_reason(
        unsupported("scores", call.scores.dtype, (torch.float16, torch.bfloat16, torch.float32)),
        unsupported_count(call.indices.shape[1]),
    )


@kernel("topk", supports={"lengths", "sorted"}, unsupported_reason=_unsupported_reason)
def run(call: TopkCall) -> None:
    scores, indices = call.scores, call.indices
    if scores.numel() == 0 or indices.numel() == 0:
        indices.fill_(-1)
        return
    lengths = None if call.lengths is None else call.lengths.reshape(-1)
    for wave in waves(len(scores), indices.shape[1], 0):
        select(
            scores[wave],
            None if lengths is None else lengths[wave],
            None,
            indices[wave],
            None,
            call.sorted,
        )


def _room(k: int) -> int:
    """Candidates for a row. Independent scores give about 1.4 k."""
    return padded(4 * k, 256)


def waves(rows: int, k: int, row_bytes: int) -> Iterator[slice]:
    """Cut rows so that their scratch memory stays bounded."""
    step = max(1, _WAVE_BYTES // (row_bytes + 16 * _room(k)))
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


def select(
    scores: Tensor,
    lengths: Tensor | None,
    ranges: Tensor | None,
    indices: Tensor,
    kept: Tensor | None,
    sorted: bool,
) -> None:
    (count, size), k = scores.shape, indices.shape[1]
    rows = _Rows(
        scores,
        unspecialised(scores.stride(0)),
        scores.stride(1),
        unspecialised(size),
        views.small_view(lengths),
        ranges,
    )
    # More shares read a long row faster; fewer give a tighter bound.
    least, room = ceil_div(k, _SHARE), _room(k)
    most = max(least, min(ceil_div(k, 16), 128))
    shares = max(least, min(most, size // 4096, gpu_of(scores.device).multiprocessors // count))
    bounds = indices.new_empty(count, shares, dtype=torch.int64)
    candidates, counts = bounds.new_empty(count, room), indices.new_empty(count)

    _bound[count, shares](
        rows,
        bounds,
        counts,
        unspecialised(ceil_div(k, shares)),
        _COLUMNS,
        8,
        **dependent_launch(scores.device),
        num_warps=4,
    )
    chunks = ceil_div(size, _CHUNK)
    _collect[(count * chunks,)](
        rows,
        bounds,
        unspecialised(shares),
        candidates,
        counts,
        unspecialised(chunks),
        room,
        padded(most),
        _CHUNK,
        _DEPTH,
        **dependent_launch(scores.device),
        num_warps=_CHUNK // _DEPTH // 32,
    )
    _repair[(count,)](
        rows,
        candidates,
        counts,
        unspecialised(k),
        room,
        4096,
        **dependent_launch(scores.device),
        num_warps=16,
    )
    ordering.write_best(candidates, counts, indices, kept, sorted)
