"""The loading warps. They go from one job's tiles to the next one's with no pause.

`parts` are a cache's values, rope and scales. Each is None, or a tensor for each of two caches.
STRIDES says how many of a part's items one step of a listed place is.
"""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from npu_ops.backends.triton._gluon import barrier, start_copy, wait_for_previous_kernel
from npu_ops.backends.triton.attention._hopper import dequantise
from npu_ops.backends.triton.attention._hopper.jobs import Jobs, query_of, tiles_of
from npu_ops.backends.triton.attention._hopper.pipeline import (
    FLOATS,
    FREE,
    GROUP,
    HALF,
    LOADED,
    RING,
    ROPE,
    SHARED,
    TILE,
    VECTOR,
    Shared,
    buffer_of,
    channels,
    in_ring,
    signal,
)
from npu_ops.backends.triton.views import Value

_CODES = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
_ONE_ROW_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_SWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(16, 1, 2, [1, 0]))
_MATRIX = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


class _Tile(NamedTuple):
    exists: Value
    in_first: Value  # which cache it comes from
    rows: Value  # their places, or -1
    scales: Value  # likewise, if the list has two numbers for each row


@gluon.jit
def _start_job(jobs: Jobs, job: Value) -> Value:
    first, stop, in_first, in_both = tiles_of(jobs, job)
    return job, first, stop, in_first, in_both


@gluon.jit
def _next_tile(jobs: Jobs, cursor: Value) -> Value:
    """Return it, and the cursor that follows. Nothing waits for its places until they are used."""
    if cursor[1] == cursor[2]:
        cursor = _start_job(jobs, cursor[0] + gl.num_programs(0))
    job, turn, stop, in_first, in_both = cursor
    listed = turn + gl.where(turn < in_first, 0, jobs.second_tile - in_first)
    places = jobs.places + (query_of(jobs, job)[0] * jobs.tiles + listed) * TILE
    rows = gl.arange(0, TILE, gl.SliceLayout(1, FLOATS))
    if places.dtype.element_ty == gl.int64:
        pairs = places.to(gl.pointer_type(gl.int32))
        scales = gl.load(pairs + 2 * gl.arange(0, TILE, _ONE_ROW_EACH), turn < in_both, -1)
        rows = gl.load(pairs + 2 * rows + 1, turn < in_both, -1)
    else:
        scales, rows = 0, gl.load(places + rows, turn < in_both, -1)
    tile = _Tile(job < jobs.count, turn < in_first, rows, scales)
    return tile, (job, turn + 1, stop, in_first, in_both)


@gluon.jit
def _fetch(
    target: Value, part: Value, tile: _Tile, STRIDE: gl.constexpr, FIRST: gl.constexpr = 0
) -> None:
    """A missing row arrives as zeros."""
    layout: gl.constexpr = FLOATS if target.dtype.primitive_bitwidth == 16 else _CODES
    rows = gl.convert_layout(tile.rows, gl.SliceLayout(1, layout), assert_trivial=True)[:, None]
    base = gl.where(tile.in_first, part[0], part[1]).to(gl.pointer_type(target.dtype))
    steps = rows.to(gl.uint32).to(gl.int64) * STRIDE
    start_copy(target, base + channels(target.shape[1], layout) + steps + FIRST, rows >= 0)


@gluon.jit
def _publish(shared: Shared, rope: Value, tile: _Tile, turn: Value, STRIDE: gl.constexpr) -> None:
    """Give the softmax warps a tile's places, and its rope if that has channels of its own."""
    if rope is not None:
        _fetch(shared.weights.index(in_ring(turn, RING)[0]), rope, tile, STRIDE)
    shared.slots.index(in_ring(turn, RING)[0]).store(tile.rows)


@gluon.jit
def _free_buffer(shared: Shared, turn: Value, half: gl.constexpr) -> Value:
    """Wait for it."""
    buffer, phase = buffer_of(shared, turn, half)
    mbarrier.wait(shared.barriers.index(FREE + buffer), 1 - phase)
    return buffer


@gluon.jit
def load_floats(shared: Shared, jobs: Jobs, parts: Value, STRIDES: gl.constexpr) -> None:
    wait_for_previous_kernel()
    tile, cursor = _next_tile(jobs, _start_job(jobs, gl.program_id(0)))
    turn = 0
    while tile.exists:
        for half in gl.static_range(2):
            buffer = _free_buffer(shared, turn, half)
            loaded = shared.barriers.index(LOADED + buffer)
            _fetch(shared.buffers.index(buffer), parts[0], tile, STRIDES[0], half * HALF)
            if half == 0:
                _publish(shared, parts[1], tile, turn, STRIDES[1])
            async_copy.mbarrier_arrive(loaded, increment_count=False)
            signal(loaded)
            if half == 0:
                coming, cursor = _next_tile(jobs, cursor)
        tile, turn = coming, turn + 1
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def allocate_staging(IS_V4: gl.constexpr) -> Value:
    """Four groups of codes, the scales, and V4's rope."""
    staging = ()
    for _ in gl.static_range(3 if IS_V4 else 4):
        staging += (gl.allocate_shared_memory(gl.int32, [TILE, GROUP // 4], _SWIZZLED),)
    if IS_V4:
        staging += (
            gl.allocate_shared_memory(gl.int32, [TILE, (GROUP - ROPE) // 4], _MATRIX),
            gl.allocate_shared_memory(gl.int64, [TILE], VECTOR),
            gl.allocate_shared_memory(gl.bfloat16, [TILE, ROPE], SHARED),
        )
    else:
        staging += (gl.allocate_shared_memory(gl.float32, [TILE, 4], _MATRIX),)
    return staging


@gluon.jit
def _stage(
    staging: Value, parts: Value, tile: _Tile, group: gl.constexpr, STRIDES: gl.constexpr
) -> None:
    """The scales come with the second group, when the last tile's have been read."""
    _fetch(staging[group], parts[0], tile, STRIDES[0] // 4, group * GROUP // 4)
    if len(staging) == 5:
        if group == 1:
            _fetch(staging[4], parts[2], tile, STRIDES[2])
    elif group == 1:
        scales = gl.where(tile.in_first, parts[2][0], parts[2][1])
        start_copy(staging[4], scales + tile.scales, tile.scales >= 0)
    elif group == 3:
        _fetch(staging[5], parts[1], tile, STRIDES[1])
    async_copy.commit_group()


@gluon.jit
def load_quantised(
    shared: Shared, staging: Value, jobs: Jobs, parts: Value, STRIDES: gl.constexpr
) -> None:
    """As each group of codes leaves the staging area, the next tile's sets out for it."""
    is_v4: gl.constexpr = len(staging) > 5
    stored: gl.constexpr = parts[0][0].dtype.element_ty
    wait_for_previous_kernel()
    first, cursor = _next_tile(jobs, _start_job(jobs, gl.program_id(0)))
    _publish(shared, None if is_v4 else parts[1], first, 0, STRIDES[1])
    for group in gl.static_range(4):
        _stage(staging, parts, first, group, STRIDES)
    following, cursor = _next_tile(jobs, cursor)
    turn, is_staged = 0, first.exists
    while is_staged:
        async_copy.wait_group(2)
        barrier()
        scales, words = dequantise.load_scales(staging[4]), staging[0].load(dequantise.WORDS)
        for group in gl.static_range(4):
            if group % 2 == 0:
                buffer = _free_buffer(shared, turn, group // 2)
            if is_v4:
                values = dequantise.times_powers(words, scales[0], staging[5], group)
            else:
                values = dequantise.times_float(words, scales[group], stored, shared.buffers.dtype)
            shared.buffers.index(buffer).slice(group % 2 * GROUP, GROUP, 1).store(values)
            if group == 1 or group == 2:
                async_copy.wait_group(2)  # for the next group
            signal(shared.barriers.index(LOADED + 2 * buffer + group % 2))
            if group < 3:
                words = staging[group + 1].load(dequantise.WORDS)
            if group == 2:
                _publish(shared, None if is_v4 else parts[1], following, turn + 1, STRIDES[1])
            _stage(staging, parts, following, group, STRIDES)
            if group == (2 if is_v4 else 1):  # places are slow to come, but take registers
                coming, cursor = _next_tile(jobs, cursor)
        turn, is_staged, following = turn + 1, following.exists, coming
    async_copy.wait_group(0)
