"""compressed_attention's kernel for DeepSeek-V4's rows: its loaders, on _hopper.py's pipeline."""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from npu_ops.backends.triton._gluon import barrier, start_copy, wait_for_previous_kernel
from npu_ops.backends.triton.attention import _hopper as pipeline
from npu_ops.backends.triton.attention._hopper import (
    CODES,
    FLOATS,
    GROUP,
    HALF,
    LOADED,
    RING,
    SHARED,
    SHARED_WORDS,
    TILE,
    VECTOR,
    WORDS,
    Shared,
    channels,
    free_buffer,
    in_ring,
    signal,
)
from npu_ops.backends.triton.attention.listing import Lists
from npu_ops.backends.triton.views import Value, restored

_ROPE = gl.constexpr(64)  # as many channels as share a scale
_ONE_ROW_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_HALVES = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0]))  # WORDS, dequantised
_NARROW_WORDS = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
# An e4m3 value is exact in the upper half of a float32, and a power of two in a bfloat16.
_SCALED_FP8 = gl.constexpr(
    "{ .reg .b16 a, b, c, d; .reg .b32 low, high, w, x, y, z; mov.b32 {a, b}, $2;"
    "cvt.rn.f16x2.e4m3x2 low, a; cvt.rn.f16x2.e4m3x2 high, b;"
    "mov.b32 {a, b}, low; mov.b32 {c, d}, high;"
    "cvt.f32.f16 w, a; cvt.f32.f16 x, b; cvt.f32.f16 y, c; cvt.f32.f16 z, d;"
    "prmt.b32 low, w, x, 0x7632; prmt.b32 high, y, z, 0x7632;"
    "mul.bf16x2 $0, low, $3; mul.bf16x2 $1, high, $3; }"
)
# From e8m0 to bfloat16, in both halves of a word. 0 is subnormal, and the fma turns 0xFF into NaN.
_FROM_E8M0 = gl.constexpr(
    "{ .reg .b32 x, zero; mul.lo.u32 x, $1, 0x800080; max.u32 x, x, 0x400040; mov.b32 zero, 0;"
    "fma.rn.bf16x2 $0, x, zero, x; }"
)


class _Tiles(NamedTuple):
    """This program's share of a query's tiles, which are numbered from 0."""

    places: Value  # the query's list, as pairs of int32
    first: Value
    count: Value
    in_window: Value  # how many of the query's tiles in use come from the first cache
    skipped: Value  # the unused ones that lie between those and the second's


@gluon.jit
def _listed(tiles: _Tiles, tile: Value, OF_SCALES: gl.constexpr = False) -> Value:
    """Where a tile's rows lie in their cache, in 16 bytes, or its scales, in 8. -1 is no row."""
    turn = tiles.first + tile
    turn += gl.where(turn < tiles.in_window, 0, tiles.skipped)
    rows = gl.arange(0, TILE, _ONE_ROW_EACH if OF_SCALES else gl.SliceLayout(1, FLOATS))
    pairs = tiles.places + turn.to(gl.int64) * (2 * TILE)
    return gl.load(pairs + (2 * rows + (0 if OF_SCALES else 1)), tile < tiles.count, -1)


@gluon.jit
def _own(part: Value, tiles: _Tiles, tile: Value) -> Value:
    return gl.where(tiles.first + tile < tiles.in_window, part[0], part[1])


@gluon.jit
def _fetch(target: Value, base: Value, rows: Value, FIRST: gl.constexpr) -> None:
    """A missing row arrives as zeros."""
    layout: gl.constexpr = CODES if target.dtype == gl.int32 else FLOATS
    rows = gl.convert_layout(rows, gl.SliceLayout(1, layout), assert_trivial=True)[:, None]
    steps = rows.to(gl.uint32).to(gl.int64) * (128 // target.dtype.primitive_bitwidth)
    start_copy(target, base + channels(target.shape[1], layout) + steps + FIRST, rows >= 0)


@gluon.jit
def _load_floats(shared: Shared, values: Value, tiles: _Tiles) -> None:
    coming = _listed(tiles, 0)
    for tile in range(tiles.count):
        rows, coming = coming, _listed(tiles, tile + 1)
        for half in gl.static_range(2):
            buffer = free_buffer(shared, tile, half)
            loaded = shared.barriers.index(LOADED + buffer)
            _fetch(shared.latents.index(buffer), _own(values, tiles, tile), rows, half * HALF)
            if half == 0:
                shared.slots.index(in_ring(tile, RING)[0]).store(rows)
            async_copy.mbarrier_arrive(loaded, increment_count=False)
            signal(loaded)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _fetch_group(
    staging: Value, parts: Value, tiles: _Tiles, tile: Value, places: Value, group: gl.constexpr
) -> None:
    """The scales come with the second group, when the last tile's have been read."""
    rows, scales = places
    _fetch(staging[group], _own(parts[0], tiles, tile), rows, group * GROUP // 4)
    if group == 1:
        start_copy(staging[5], _own(parts[2], tiles, tile) + scales, scales >= 0)
    if group == 3:
        _fetch(staging[4], _own(parts[1], tiles, tile), rows, 0)
    async_copy.commit_group()


@gluon.jit
def _scale(scales: Value, INDEX: gl.constexpr) -> Value:
    exponent = (scales >> INDEX // 4 * 32).to(gl.int32) >> INDEX % 4 * 8 & 0xFF
    return gl.inline_asm_elementwise(_FROM_E8M0, "=r,r", [exponent], gl.int32, True, 1)[:, None]


@gluon.jit
def _dequantised(words: Value, scales: Value) -> Value:
    pairs = gl.inline_asm_elementwise(
        _SCALED_FP8, "=r,=r,r,r", [words, scales], (gl.int32, gl.int32), True, 1
    )
    pairs = gl.join(pairs[0], pairs[1])
    halves = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16))
    return gl.reshape(halves, [TILE, 4 * words.shape[1]]).to(gl.bfloat16, bitcast=True)


@gluon.jit
def _side_by_side(left: Value, right: Value) -> Value:
    left = gl.convert_layout(left, right.type.layout, assert_trivial=True)
    return gl.reshape(gl.permute(gl.join(left, right), (0, 2, 1)), [TILE, GROUP])


@gluon.jit
def _load_packed(shared: Shared, staging: Value, parts: Value, tiles: _Tiles) -> None:
    """As each group of channels leaves the staging area, the next tile's sets out for it."""
    first = _listed(tiles, 0), _listed(tiles, 0, True)
    coming = _listed(tiles, 1), _listed(tiles, 1, True)
    shared.slots.index(0).store(first[0])
    for group in gl.static_range(4):
        _fetch_group(staging, parts, tiles, 0, first, group)
    for tile in range(tiles.count):
        async_copy.wait_group(2)
        barrier()
        scales, words = staging[5].load(gl.SliceLayout(1, WORDS)), staging[0].load(WORDS)
        places, coming = coming, (_listed(tiles, tile + 2), _listed(tiles, tile + 2, True))
        for group in gl.static_range(4):
            if group % 2 == 0:
                buffer = free_buffer(shared, tile, group // 2)
            own = _scale(scales, 2 * group)
            if group < 3:
                is_left = channels(GROUP // 4, WORDS) < _ROPE // 4
                values = _dequantised(words, gl.where(is_left, own, _scale(scales, 2 * group + 1)))
            else:
                values = _side_by_side(_dequantised(words, own), staging[4].load(_HALVES))
            shared.latents.index(buffer).slice(group % 2 * GROUP, GROUP, 1).store(values)
            if group == 1 or group == 2:
                async_copy.wait_group(2)  # for the next group
            barrier()
            mbarrier.arrive(shared.barriers.index(LOADED + 2 * buffer + group % 2))
            if group < 3:
                words = staging[group + 1].load(WORDS)
            if group == 2:
                shared.slots.index(in_ring(tile + 1, RING)[0]).store(places[0])
            _fetch_group(staging, parts, tiles, tile + 1, places, group)
    async_copy.wait_group(0)


@gluon.jit
def attend(
    query: Value,
    parts: Value,
    lists: Lists,
    results: Value,
    partials: Value,
    scale: Value,
    tokens: Value,
    first_row: Value,
    HEADS: gl.constexpr,
    PACKED: gl.constexpr,
) -> None:
    """The query is (tensor, strides). `parts` are the values, and if they are PACKED, as int32,
    the rope and the scales, as one int64 a row. Each part is a tensor for each cache."""
    blocks: gl.constexpr = (HEADS + TILE - 1) // TILE
    row, first_head = (
        restored(first_row) + gl.program_id(0) // blocks,
        gl.program_id(0) % blocks * TILE,
    )
    own = row - restored(lists.first_row)
    outer, inner = (row // restored(tokens)).to(gl.int64), (row % restored(tokens)).to(gl.int64)
    shared, half = pipeline.start(query, (outer, inner, first_head), HEADS, PACKED)

    wait_for_previous_kernel()
    in_window = gl.load(lists.used + 2 * own)
    in_both = in_window + gl.load(lists.used + 2 * own + 1)
    span = gl.cdiv(in_both, gl.num_programs(1))
    first = gl.program_id(1) * span
    count = gl.maximum(gl.minimum(span, in_both - first), 0)
    places = lists.places + own.to(gl.int64) * restored(lists.tiles) * TILE
    places = places.to(gl.pointer_type(gl.int32))
    tiles = _Tiles(places, first, count, in_window, restored(lists.second_tile) - in_window)
    if PACKED:
        staging = ()
        for _ in gl.static_range(3):
            staging += (gl.allocate_shared_memory(gl.int32, [TILE, GROUP // 4], SHARED_WORDS),)
        staging += (
            gl.allocate_shared_memory(gl.int32, [TILE, _ROPE // 4], _NARROW_WORDS),
            gl.allocate_shared_memory(gl.bfloat16, [TILE, _ROPE], SHARED),
            gl.allocate_shared_memory(gl.int64, [TILE], VECTOR),
        )
        sums = gl.warp_specialize(
            [
                (pipeline.sum_values, (shared, count, PACKED)),
                (pipeline.softmax, (shared, (half,), count, scale, PACKED)),
                (_load_packed, (shared, staging, parts, tiles)),
            ],
            [4, 4],
            [128, 64],
        )
    else:
        sums = gl.warp_specialize(
            [
                (pipeline.sum_values, (shared, count, PACKED)),
                (pipeline.softmax, (shared, (half,), count, scale, PACKED)),
                (_load_floats, (shared, parts[0], tiles)),
            ],
            [4, 4],
            [136, 56],
        )
    place = row.to(gl.int64), restored(first_row), first_head
    pipeline.finish(shared, sums, results, partials, place, in_both > 0, HEADS)
