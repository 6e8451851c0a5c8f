"""Lists where each query's rows lie in compressed_attention's two caches.

The attention kernel then has one load between it and a row, which Triton can prefetch, and its
programs do not each wait for lengths, indices and tables in turn.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from npu_ops.backends.triton.dependent_launch import wait_for_previous_kernel
from npu_ops.backends.triton.rows import Batch, batch_of, find_keys, find_row
from npu_ops.backends.triton.views import Value, View, at, restored, small_view, unspecialised
from npu_ops.ops.attention.calls import KeySource

_AT_ONCE = tl.constexpr(1024)


class Selection(NamedTuple):
    batch: Batch
    indices: View | None
    k: int
    steps: tuple[int, ...]
    exists: tl.constexpr


def selection_of(source: KeySource, steps: tuple[int, ...], exists: bool = True) -> Selection:
    """A place is two numbers. `steps` has what a page and a row add to the first, and then to the
    second. So (1, 0, 0, 1) lists the page and the offset."""
    chosen = (
        small_view(source.indices),
        unspecialised(source.most_rows),
        tuple(map(unspecialised, steps)),
    )
    return Selection(batch_of(source.batch), *chosen, tl.constexpr(exists))


class Lists(NamedTuple):
    """The scratch memory of a wave of queries. Its sizes are unspecialised."""

    places: Value  # int64 [queries, tiles, keys]: first << 32 | second, or -1
    gaps: Value  # int32 [queries, tiles]: whether a tile has a -1
    used: Value  # int32 [queries, 2]: each source's tiles, up to the last that has a row
    first_row: int
    tiles: int
    second_tile: int  # where the second source's start
    keys: tl.constexpr


@triton.jit
def _list_source(selection: Selection, lists: Lists, first_tile: Value) -> Value:
    query, tiles_at_once = tl.program_id(0), tl.arange(0, _AT_ONCE // lists.keys)
    row = restored(lists.first_row) + query
    outer, inner, request, start, end, first_key = find_row(selection.batch, row)
    count = end - start if selection.indices is None else restored(selection.k)
    base = query.to(tl.int64) * restored(lists.tiles) + first_tile
    used = tl.zeros_like(tiles_at_once)
    for first in range(0, count, _AT_ONCE):
        tiles = first // lists.keys.value + tiles_at_once
        columns = tiles[:, None] * lists.keys + tl.arange(0, lists.keys)[None, :]
        if selection.indices is None:
            positions = start + columns
        else:
            address = at(selection.indices, outer, inner, 0, columns)
            positions = tl.load(address, columns < count, -1)
        seen = (positions >= 0) & (positions < end)
        positions = positions.to(tl.int32)
        page, slot, seen = find_keys(selection.batch.keys, request, first_key, positions, seen)
        high = page * restored(selection.steps[0]) + slot * restored(selection.steps[1])
        low = page * restored(selection.steps[2]) + slot * restored(selection.steps[3])
        places = tl.where(seen, high.to(tl.int64) << 32 | low, -1)
        begun, found = tiles * lists.keys < count, tl.sum(seen.to(tl.int32), 1)
        tl.store(lists.places + base * lists.keys + columns, places, begun[:, None])
        tl.store(lists.gaps + base + tiles, found < lists.keys, begun)
        used = tl.where(found > 0, tiles + 1, used)
    return tl.max(used)


@triton.jit
def list_rows(first: Selection, second: Selection, lists: Lists, PDL: tl.constexpr) -> None:
    """A program takes one source of one query."""
    wait_for_previous_kernel(PDL)
    used = tl.cast(0, tl.int32)
    if tl.program_id(1) == 0:
        used = _list_source(first, lists, 0)
    elif second.exists:
        used = _list_source(second, lists, restored(lists.second_tile))
    tl.store(lists.used + 2 * tl.program_id(0) + tl.program_id(1), used)
