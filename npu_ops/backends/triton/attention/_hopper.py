"""Attention to rows of 512 channels on Hopper, in Triton's Gluon dialect.

A program takes 64 heads of one query. Its warps have three roles, which work on different tiles of
64 rows at the same time:

- the loader, which each op brings, gathers a tile's rows and dequantises them;
- the softmax warps multiply the query by them, and turn the logits into weights;
- the summing warps multiply the weights by the same rows, and hold the output in registers.

A buffer in shared memory holds half of a tile's channels. Half of the query stays in registers,
which makes room for a fifth buffer, or else for the codes that wait to be dequantised.
"""

import math
from typing import NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from npu_ops.backends.triton._gluon import barrier, start_copy
from npu_ops.backends.triton.attention.flash import LEAST_PEAK
from npu_ops.backends.triton.attention.planning import HOPPER_TILE
from npu_ops.backends.triton.views import Value

TILE = gl.constexpr(HOPPER_TILE)
_LATENT, GROUP = gl.constexpr(512), gl.constexpr(128)
HALF, RING = gl.constexpr(256), gl.constexpr(3)
_LOG2_OF_E = gl.constexpr(math.log2(math.e))
_HEADROOM = gl.constexpr(15.0)  # a weight may reach 2 ** this, which float16 holds
_QUERY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
FLOATS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
CODES = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
# Four lanes a row, so that the stores of dequantised values have no bank conflict.
WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))
_LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 128, 16]))
SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
SHARED_WORDS = gl.constexpr(gl.SwizzledSharedLayout(16, 1, 2, [1, 0]))
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# The first of each kind of barrier. Floats are loaded by the buffer, and codes by the group.
LOADED, _FREE, _SCORING, _WEIGHTED = map(gl.constexpr, (0, 8, 13, 16))
_QUERY_LOADED, _QUERY_READ, _SUMMED, _FINISHED = map(gl.constexpr, (19, 20, 21, 22))


class Shared(NamedTuple):
    latents: Value  # the buffers, which half tiles take in turn
    weights: Value  # this and the next two are rings of tiles
    slots: Value  # negative for a missing row
    decays: Value
    barriers: Value


@gluon.jit
def channels(WIDTH: gl.constexpr, layout: gl.constexpr) -> Value:
    return gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _in_each_warp(vector: Value) -> Value:
    """So that a reduction needs no barrier."""
    return vector.load(gl.BlockedLayout([2], [32], [gl.num_warps()], [0]))


@gluon.jit
def signal(target: Value) -> None:
    """Once all warps of this role have come this far."""
    barrier()
    mbarrier.arrive(target)


@gluon.jit
def in_ring(turn: Value, SIZE: gl.constexpr) -> Value:
    """Return a turn's place in a ring, and the phase of that place's barriers."""
    turn = gl.cast(turn, gl.uint32)
    return (turn % SIZE).to(gl.int32), (turn // SIZE % 2).to(gl.int32)


@gluon.jit
def _buffer(shared: Shared, tile: Value, half: gl.constexpr) -> Value:
    return in_ring(2 * tile + half, shared.latents.shape[0])


@gluon.jit
def free_buffer(shared: Shared, tile: Value, half: gl.constexpr) -> Value:
    """Wait for it. The query passes through the last one, on its way to registers."""
    buffer, phase = _buffer(shared, tile, half)
    first_of_last = 2 * tile + half == shared.latents.shape[0] - 1
    freed = shared.barriers.index(gl.where(first_of_last, _QUERY_READ, _FREE + buffer))
    mbarrier.wait(freed, gl.where(first_of_last, 0, 1 - phase))
    return buffer


@gluon.jit
def _start_logits(shared: Shared, queries: Value, tile: Value, QUANTISED: gl.constexpr) -> Value:
    logits = gl.zeros([TILE, TILE], gl.float32, _LOGITS)
    for group in gl.static_range(4):
        buffer, phase = _buffer(shared, tile, group // 2)
        if QUANTISED:
            mbarrier.wait(shared.barriers.index(LOADED + 2 * buffer + group % 2), phase)
            hopper.fence_async_shared()
        elif group % 2 == 0:
            mbarrier.wait(shared.barriers.index(LOADED + buffer), phase)
        keys = shared.latents.index(buffer).slice(group % 2 * GROUP, GROUP, 1).permute((1, 0))
        logits = hopper.warpgroup_mma(
            queries[group], keys, logits, use_acc=group > 0, is_async=True
        )
    if len(queries) > 4:
        rope = shared.weights.index(in_ring(tile, RING)[0]).permute((1, 0))
        logits = hopper.warpgroup_mma(queries[4], rope, logits, is_async=True)
    return logits


@gluon.jit
def _sums_in_threads(weights: Value) -> Value:
    """[heads, 4], for the four lanes that hold a head's weights."""
    return gl.sum(gl.sum(gl.reshape(weights, [TILE, 8, 4, 2]), 3), 1)


@gluon.jit
def softmax(
    shared: Shared, query: Value, tiles: Value, scale: Value, QUANTISED: gl.constexpr
) -> None:
    """Weights are relative to a base, which follows the peak only when that has risen far. So the
    sums seldom need rescaling. In the end `decays` has the last decays, the peaks and the totals.

    `query` is its second half, and then its rope if that has channels of its own.
    """
    barriers, queries = shared.barriers, ()
    mbarrier.wait(barriers.index(_QUERY_LOADED), 0)
    passing = shared.latents.index(shared.latents.shape[0] - 1)
    for first in gl.static_range(0, HALF, GROUP):
        queries += (passing.slice(first, GROUP, 1).load(gl.DotOperandLayout(0, _LOGITS, 2)),)
    queries += query[0].slice(0, GROUP, 1), query[0].slice(GROUP, GROUP, 1)
    queries += query[1:]
    hopper.fence_async_shared()
    signal(barriers.index(_QUERY_READ))
    peak = gl.full([TILE], -float("inf"), gl.float32, gl.SliceLayout(1, _LOGITS))
    base, totals = peak, _sums_in_threads(gl.zeros([TILE, TILE], gl.float32, _LOGITS))
    by_head: gl.constexpr = gl.SliceLayout(1, totals.type.layout)
    for tile in range(tiles):
        turn, pending = in_ring(tile, RING)[0], _start_logits(shared, queries, tile, QUANTISED)
        has_gaps = gl.min(_in_each_warp(shared.slots.index(turn))) < 0
        if not QUANTISED:
            mbarrier.arrive(barriers.index(_SCORING + turn))
        logits = hopper.warpgroup_mma_wait(0, deps=[pending]) * (scale * _LOG2_OF_E)
        if has_gaps:
            rows = shared.slots.index(turn).load(gl.SliceLayout(0, _LOGITS))
            logits = gl.where(rows[None, :] >= 0, logits, -float("inf"))
        peak = gl.maximum(peak, gl.max(logits, 1))
        earlier_base, base = base, gl.where(peak > base + _HEADROOM, peak, base)
        finite_base = gl.where(base == -float("inf"), 0.0, base)
        decay, weights = gl.exp2(earlier_base - finite_base), gl.exp2(logits - finite_base[:, None])
        shared.decays.index(turn).store(decay)
        if len(query) > 1:
            barrier()  # no warp reads the rope any more
        shared.weights.index(turn).store(weights.to(shared.weights.dtype))
        hopper.fence_async_shared()
        signal(barriers.index(_WEIGHTED + turn))
        totals *= gl.convert_layout(decay, by_head, assert_trivial=True)[:, None]
        totals += _sums_in_threads(weights)
    decay = gl.where(base == peak, 1.0, gl.exp2(base - peak))
    total = gl.convert_layout(gl.sum(totals, 1), decay.type.layout, assert_trivial=True) * decay
    mbarrier.wait(barriers.index(_SUMMED), 0)
    for i in gl.static_range(3):
        shared.decays.index(i).store((decay, peak, total)[i])
    signal(barriers.index(_FINISHED))


@gluon.jit
def sum_values(shared: Shared, tiles: Value, QUANTISED: gl.constexpr) -> Value:
    barriers = shared.barriers
    low = gl.zeros([TILE, HALF], gl.float32, _SUMS)
    high = gl.zeros([TILE, HALF], gl.float32, _SUMS)
    for tile in range(tiles):
        turn, phase = in_ring(tile, RING)
        weights, decays = shared.weights.index(turn), shared.decays.index(turn)
        first, second = _buffer(shared, tile, 0)[0], _buffer(shared, tile, 1)[0]
        mbarrier.wait(barriers.index(_WEIGHTED + turn), phase)
        if gl.max((_in_each_warp(decays) != 1).to(gl.int32)) != 0:
            decay = decays.load(gl.SliceLayout(1, _SUMS))[:, None]
            low, high = low * decay, high * decay
        # These products are kept for the next tile's softmax, when the tensor cores would be idle.
        # With quantised rows the loader is the slowest role, and needs the buffers sooner.
        if not QUANTISED:
            following, its_phase = in_ring(tile + 1, RING)
            mbarrier.wait(barriers.index(_SCORING + following), its_phase, tile + 1 < tiles)
        low = hopper.warpgroup_mma(weights, shared.latents.index(first), low, is_async=True)
        high = hopper.warpgroup_mma(weights, shared.latents.index(second), high, is_async=True)
        low = hopper.warpgroup_mma_wait(1, deps=[low])
        signal(barriers.index(_FREE + first))
        high = hopper.warpgroup_mma_wait(0, deps=[high])
        signal(barriers.index(_FREE + second))
    signal(barriers.index(_SUMMED))
    mbarrier.wait(barriers.index(_FINISHED), 0)
    return low, high


@gluon.jit
def fetch_query(
    target: Value, query: Value, place: Value, CHANNEL: gl.constexpr, HEADS: gl.constexpr
) -> None:
    base, strides = query
    outer, inner, first_head = place
    heads = first_head + gl.arange(0, TILE, gl.SliceLayout(1, _QUERY))[:, None]
    rows = base + outer * strides[0] + inner * strides[1] + heads.to(gl.int64) * strides[2]
    start_copy(target, rows + CHANNEL + channels(target.shape[1], _QUERY), heads < HEADS)


@gluon.jit
def start(query: Value, place: Value, HEADS: gl.constexpr, QUANTISED: gl.constexpr) -> Value:
    """Return the shared memory, and the second half of the query, which stays there.

    The previous kernel only finds the rows, so the query is fetched before that has ended.
    """
    dtype: gl.constexpr = query[0].dtype.element_ty
    buffers: gl.constexpr = 4 if QUANTISED else 5
    latents = gl.allocate_shared_memory(dtype, [buffers, TILE, HALF], SHARED)
    weights = gl.allocate_shared_memory(dtype, [RING, TILE, TILE], SHARED)
    slots = gl.allocate_shared_memory(gl.int32, [RING, TILE], VECTOR)
    decays = gl.allocate_shared_memory(gl.float32, [RING, TILE], VECTOR)
    barriers = gl.allocate_shared_memory(gl.int64, [_FINISHED + 1, 1], mbarrier.MBarrierLayout())
    resident = gl.allocate_shared_memory(dtype, [TILE, HALF], SHARED)
    # Each thread's copies arrive by themselves, and the stores of all threads together.
    loads: gl.constexpr = 1 if QUANTISED else 129
    for i in gl.static_range(_FINISHED + 1):
        mbarrier.init(barriers.index(i), loads if i < _FREE else 256 if i == _QUERY_LOADED else 1)
    barrier()
    fetch_query(latents.index(buffers - 1), query, place, 0, HEADS)
    fetch_query(resident, query, place, HALF, HEADS)
    async_copy.mbarrier_arrive(barriers.index(_QUERY_LOADED), increment_count=False)
    return Shared(latents, weights, slots, decays, barriers), resident


@gluon.jit
def finish(
    shared: Shared,
    sums: Value,
    results: Value,
    partials: Value,
    place: Value,
    has_keys: Value,
    HEADS: gl.constexpr,
) -> None:
    """Store the results, which are contiguous, or with `partials` what `flash.merge` takes."""
    out, lse, max_logits, sinks = results
    partial_sums, partial_weights = partials
    row, first_row, first_head = place
    latents, decays = shared.latents, shared.decays
    by_head: gl.constexpr = gl.SliceLayout(1, _SUMS)
    decay = decays.index(0).load(by_head)
    peak, total = decays.index(1).load(by_head), decays.index(2).load(by_head)
    heads = first_head + gl.arange(0, TILE, by_head)
    real, place = heads < HEADS, row * HEADS + heads
    if has_keys:
        peak = gl.maximum(peak, LEAST_PEAK)
    if partial_sums is not None:
        place = (place - first_row.to(gl.int64) * HEADS) * gl.num_programs(1) + gl.program_id(1)
        gl.store(partial_weights + 2 * place, peak, real)
        gl.store(partial_weights + 2 * place + 1, total, real)
        items = place[:, None] * _LATENT + channels(HALF, _SUMS)
        for half in gl.static_range(2):
            gl.store(partial_sums + items + half * HALF, sums[half] * decay[:, None], real[:, None])
    else:
        if lse is not None:
            gl.store(lse + place, (peak + gl.log2(total)) / _LOG2_OF_E, real)
        if max_logits is not None:
            gl.store(
                max_logits + place, gl.where(total == 0, -float("inf"), peak / _LOG2_OF_E), real
            )
        empty, no_share = total == 0, gl.where(peak == -float("inf"), 0.0, float("nan"))
        if sinks is not None:
            total += gl.exp2(gl.load(sinks + heads, real).to(gl.float32) * _LOG2_OF_E - peak)
        # Through shared memory, so that the stores are 16 bytes wide.
        share = gl.where(empty, no_share, decay / total)[:, None]
        for half in gl.static_range(2):
            latents.index(half).store((sums[half] * share).to(latents.dtype))
        heads = first_head + gl.arange(0, TILE, gl.SliceLayout(1, _QUERY))[:, None]
        items = (row * HEADS + heads) * _LATENT + channels(HALF, _QUERY)
        for half in gl.static_range(2):
            gl.store(out + items + half * HALF, latents.index(half).load(_QUERY), heads < HEADS)
