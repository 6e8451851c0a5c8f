"""Lists where each query's rows lie in one cache or two.

The attention kernel then has one load between it and a row, which Triton can prefetch, and its
programs do not each wait for lengths, indices and tables in turn.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from npu_ops.backends.triton.dependent_launch import dependent_launch, wait_for_previous_kernel
from npu_ops.backends.triton.launch_cache import launch, scratch
from npu_ops.backends.triton.rows import Batch, batch_of, find_keys, find_row
from npu_ops.backends.triton.runtime import gpu_of
from npu_ops.backends.triton.views import (
    Value,
    View,
    at,
    ceil_div,
    padded,
    restored,
    small_view,
    unspecialised,
)
from npu_ops.ops.attention.calls import KeySource

_WAVE_BYTES, _MOST_AT_ONCE = 256 << 20, 2048


class _Selection(NamedTuple):
    batch: Batch
    indices: View | None
    k: int
    steps: tuple[int, ...]
    at_once: tl.constexpr


class Lists(NamedTuple):
    """The scratch memory of a wave of queries. Its sizes are unspecialised."""

    places: Value  # [queries, tiles, keys]: int32, or int64 for first << 32 | second; -1 is no row
    gaps: Value | None  # int32 [queries, tiles]: whether a tile has a -1
    used: Value  # int32 [queries, 2]: each source's tiles, up to the last that has a row
    first_row: int
    tiles: int
    second_tile: int  # where the second source's start
    keys: tl.constexpr


@triton.jit
def _list_source(selection: _Selection, lists: Lists, first_tile: Value) -> Value:
    query, tiles_at_once = tl.program_id(0), tl.arange(0, selection.at_once // lists.keys)
    row = restored(lists.first_row) + query
    outer, inner, request, start, end, first_key = find_row(selection.batch, row)
    count = end - start if selection.indices is None else restored(selection.k)
    base = query.to(tl.int64) * restored(lists.tiles) + first_tile
    used = tl.zeros([tiles_at_once.shape[0], lists.keys], tl.int32)
    for first in range(0, count, selection.at_once):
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
        places = page * restored(selection.steps[0]) + slot * restored(selection.steps[1])
        if len(selection.steps) > 2:
            second = page * restored(selection.steps[2]) + slot * restored(selection.steps[3])
            places = places.to(tl.int64) << 32 | second
        places = tl.where(seen, places, -1)
        begun = tiles * lists.keys < count
        tl.store(lists.places + base * lists.keys + columns, places, begun[:, None])
        if lists.gaps is not None:
            tl.store(lists.gaps + base + tiles, tl.sum(seen.to(tl.int32), 1) < lists.keys, begun)
        used = tl.where(seen, tiles[:, None] + 1, used)
    return tl.max(used)


@triton.jit
def _list_rows(
    first: _Selection, second: _Selection, lists: Lists, SOURCES: tl.constexpr, PDL: tl.constexpr
) -> None:
    """A program takes one source of one query. With one source, `second` is None."""
    wait_for_previous_kernel(PDL)
    used = lists.used + 2 * tl.program_id(0)
    if tl.program_id(1) == 0:
        tl.store(used, _list_source(first, lists, 0))
        if SOURCES == 1:
            tl.store(used + 1, 0)
    elif SOURCES > 1:
        tl.store(used + 1, _list_source(second, lists, restored(lists.second_tile)))


def _selection(source: KeySource, steps: tuple[int, ...], keys: int) -> _Selection:
    # Without indices, `most_rows` depends on a length, which must not cause a compilation.
    most = source.most_rows if source.indices is not None else source.batch.window or 1024
    at_once = min(padded(most, max(keys, 128)), _MOST_AT_ONCE)
    sizes = unspecialised(source.most_rows), tuple(map(unspecialised, steps)), tl.constexpr(at_once)
    return _Selection(batch_of(source.batch), small_view(source.indices), *sizes)


def in_waves(
    out: Tensor,
    sources: list[KeySource],
    steps: Sequence[tuple[int, ...]],
    keys: int,
    marks_gaps: bool = False,
) -> Iterator[tuple[Lists, range, list[int]]]:
    """List as many queries at a time as scratch memory allows. Yield them, and each source's tiles.

    A row's place is one number or two. A source's `steps` say what a page and a row add to the
    first, and then to the second, so (1, 0, 0, 1) lists the page and the offset.
    """
    selections = [_selection(*each, keys) for each in zip(sources, steps, strict=True)]
    tiles, queries = [ceil_div(x.most_rows, keys) for x in sources], out.shape[:2].numel()
    dtype, device = torch.int32 if len(steps[0]) == 2 else torch.int64, out.device
    wave = min(queries, max(1, _WAVE_BYTES // (dtype.itemsize * sum(tiles) * keys)))
    places = scratch((wave, sum(tiles) * keys), dtype, device)
    gaps = scratch((wave, sum(tiles)), torch.int32, device) if marks_gaps else None
    used = scratch((wave, 2), torch.int32, device)
    # Few queries need a short wait, and many need small programs, of which more fit on the GPU.
    a_warp = 64 if queries <= gpu_of(device).multiprocessors // 2 else 256
    warps = max(1, max(x.at_once.value for x in selections) // a_warp)
    options = {**dependent_launch(device), "num_warps": warps}
    for start in range(0, queries, wave):
        own = range(start, min(start + wave, queries))
        sizes = unspecialised(start), unspecialised(sum(tiles)), unspecialised(tiles[0])
        lists = Lists(places, gaps, used, *sizes, tl.constexpr(keys))
        given = selections[0], selections[1] if len(sources) > 1 else None, lists, len(sources)
        launch(_list_rows, (len(own), len(sources)), *given, **options)
        yield lists, own, tiles
