"""Absorbed MLA on Hopper, in Triton's Gluon dialect.

A program takes 64 heads of one query. Its warps have three roles, which work on different tiles of
64 rows at the same time:

- the loader gathers a tile's rows, and dequantises them;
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

from npu_ops.backends.triton._gluon import barrier, start_copy, wait_for_previous_kernel
from npu_ops.backends.triton.attention.flash import LEAST_PEAK
from npu_ops.backends.triton.views import Value

TILE = gl.constexpr(64)  # heads and keys
_LATENT, _ROPE, _GROUP = gl.constexpr(512), gl.constexpr(64), gl.constexpr(128)
_HALF, _RING = gl.constexpr(256), gl.constexpr(3)
_LOG2_OF_E = gl.constexpr(math.log2(math.e))
_HEADROOM = gl.constexpr(15.0)  # a weight may reach 2 ** this, which float16 holds
_QUERY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
_FLOATS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_CODES = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
# Four lanes a row, so that the stores of dequantised values have no bank conflict.
_WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))
_LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 128, 16]))
_SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
_SHARED_WORDS = gl.constexpr(gl.SwizzledSharedLayout(16, 1, 2, [1, 0]))
_MATRIX = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# The first of each kind of barrier. Floats are loaded by the buffer, and codes by the group.
_LOADED, _FREE, _SCORING, _WEIGHTED = map(gl.constexpr, (0, 8, 13, 16))
_QUERY_LOADED, _QUERY_READ, _SUMMED, _FINISHED = map(gl.constexpr, (19, 20, 21, 22))
_FROM_FP8 = gl.constexpr(
    "{ .reg .b16 a, b, c, d; .reg .b32 low, high; mov.b32 {a, b}, $4;"
    "cvt.rn.f16x2.e4m3x2 low, a; cvt.rn.f16x2.e4m3x2 high, b;"
    "mov.b32 {a, b}, low; mov.b32 {c, d}, high;"
    "cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d; }"
)


class _Shared(NamedTuple):
    latents: Value  # the buffers, which half tiles take in turn
    ropes: Value  # this and the next two are rings of tiles; a tile's weights replace its rope
    slots: Value
    decays: Value
    barriers: Value


@gluon.jit
def _channels(WIDTH: gl.constexpr, layout: gl.constexpr) -> Value:
    return gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _in_each_warp(vector: Value) -> Value:
    """So that a reduction needs no barrier."""
    return vector.load(gl.BlockedLayout([2], [32], [gl.num_warps()], [0]))


@gluon.jit
def _signal(target: Value) -> None:
    """Once all warps of this role have come this far."""
    barrier()
    mbarrier.arrive(target)


@gluon.jit
def _place(turn: Value, SIZE: gl.constexpr) -> Value:
    """Return a turn's place in a ring, and the phase of that place's barriers."""
    turn = gl.cast(turn, gl.uint32)
    return (turn % SIZE).to(gl.int32), (turn // SIZE % 2).to(gl.int32)


@gluon.jit
def _buffer(shared: _Shared, tile: Value, half: gl.constexpr) -> Value:
    return _place(2 * tile + half, shared.latents.shape[0])


@gluon.jit
def _slots(slots: Value, tile: Value, count: Value) -> Value:
    columns = tile * TILE + gl.arange(0, TILE, gl.SliceLayout(1, _FLOATS))
    return gl.load(slots + columns, columns < count, -1)


@gluon.jit
def _fetch(
    target: Value, base: Value, slots: Value, STRIDE: gl.constexpr, layout: gl.constexpr = _FLOATS
) -> None:
    """A masked row arrives as zeros."""
    slots = gl.convert_layout(slots, gl.SliceLayout(1, layout), assert_trivial=True)
    rows = (base + slots.to(gl.int64) * STRIDE)[:, None]
    start_copy(target, rows + _channels(target.shape[1], layout), (slots >= 0)[:, None])


@gluon.jit
def _fetch_rope(
    shared: _Shared, key_rope: Value, tile: Value, slots: Value, STRIDE: gl.constexpr
) -> None:
    turn = _place(tile, _RING)[0]
    _fetch(shared.ropes.index(turn), key_rope, slots, STRIDE)
    shared.slots.index(turn).store(slots)


@gluon.jit
def _free_buffer(shared: _Shared, tile: Value, half: gl.constexpr) -> Value:
    """Wait for it. The query passes through the last one, on its way to registers."""
    buffer, phase = _buffer(shared, tile, half)
    first_of_last = 2 * tile + half == shared.latents.shape[0] - 1
    freed = shared.barriers.index(gl.where(first_of_last, _QUERY_READ, _FREE + buffer))
    mbarrier.wait(freed, gl.where(first_of_last, 0, 1 - phase))
    return buffer


@gluon.jit
def _load_floats(
    shared: _Shared, cache: Value, slots: Value, count: Value, strides: gl.constexpr
) -> None:
    key, key_rope = cache
    coming = _slots(slots, 0, count)
    for tile in range(gl.cdiv(count, TILE)):
        rows, coming = coming, _slots(slots, tile + 1, count)
        for half in gl.static_range(2):
            buffer = _free_buffer(shared, tile, half)
            loaded = shared.barriers.index(_LOADED + buffer)
            _fetch(shared.latents.index(buffer), key + half * _HALF, rows, strides[0])
            if half == 0:
                _fetch_rope(shared, key_rope, tile, rows, strides[1])
            async_copy.mbarrier_arrive(loaded, increment_count=False)
            _signal(loaded)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _fetch_codes(
    staging: Value, cache: Value, slots: Value, group: gl.constexpr, strides: gl.constexpr
) -> None:
    """The scales come with the second group, when the last tile's have been read."""
    key, _, scales = cache
    words = key.to(gl.pointer_type(gl.int32)) + group * (_GROUP // 4)
    _fetch(staging[group], words, slots, strides[0] // 4, _CODES)
    if group == 1:
        _fetch(staging[4], scales, slots, strides[2], _CODES)
    async_copy.commit_group()


@gluon.jit
def _scales_by_group(staged: Value) -> Value:
    even, odd = gl.split(gl.reshape(staged.load(_WORDS), [TILE, 2, 2]))
    pairs, scales = (gl.split(even), gl.split(odd)), ()
    by_row: gl.constexpr = gl.SliceLayout(1, _WORDS)
    for i in gl.static_range(4):
        scales += (gl.convert_layout(pairs[i % 2][i // 2], by_row, assert_trivial=True)[:, None],)
    return scales


@gluon.jit
def _dequantised(words: Value, scale: Value, stored: gl.constexpr, dtype: gl.constexpr) -> Value:
    if stored == gl.int8:  # a float whose last byte is the value plus 128
        values = ()
        for i in gl.static_range(4):
            bits = ((words ^ -0x7F7F7F80) >> 8 * i & 0xFF) | 0x4B000000
            values += (bits.to(gl.float32, bitcast=True) - (2.0**23 + 128),)
    else:
        values = gl.inline_asm_elementwise(
            _FROM_FP8,
            "=f,=f,=f,=f,r",
            [words],
            (gl.float32, gl.float32, gl.float32, gl.float32),
            True,
            1,
        )
    even, odd = (
        gl.join(values[0] * scale, values[2] * scale),
        gl.join(values[1] * scale, values[3] * scale),
    )
    return gl.reshape(gl.join(even, odd), [TILE, _GROUP]).to(dtype)


@gluon.jit
def _load_quantised(
    shared: _Shared, staging: Value, cache: Value, slots: Value, count: Value, strides: gl.constexpr
) -> None:
    """As each group of codes leaves the staging area, the next tile's sets out for it."""
    key, key_rope, _ = cache
    first, coming = _slots(slots, 0, count), _slots(slots, 1, count)
    _fetch_rope(shared, key_rope, 0, first, strides[1])
    for group in gl.static_range(4):
        _fetch_codes(staging, cache, first, group, strides)
    for tile in range(gl.cdiv(count, TILE)):
        async_copy.wait_group(2)
        barrier()
        scales, words = _scales_by_group(staging[4]), staging[0].load(_WORDS)
        rows, coming = coming, _slots(slots, tile + 2, count)
        for group in gl.static_range(4):
            if group % 2 == 0:
                buffer = _free_buffer(shared, tile, group // 2)
            values = _dequantised(words, scales[group], key.dtype.element_ty, shared.latents.dtype)
            shared.latents.index(buffer).slice(group % 2 * _GROUP, _GROUP, 1).store(values)
            if group == 1 or group == 2:
                async_copy.wait_group(2)  # for the next group
            barrier()
            mbarrier.arrive(shared.barriers.index(_LOADED + 2 * buffer + group % 2))
            if group < 3:
                words = staging[group + 1].load(_WORDS)
            if group == 2:
                _fetch_rope(shared, key_rope, tile + 1, rows, strides[1])
            _fetch_codes(staging, cache, rows, group, strides)
    async_copy.wait_group(0)


@gluon.jit
def _start_logits(shared: _Shared, queries: Value, tile: Value, QUANTISED: gl.constexpr) -> Value:
    logits = gl.zeros([TILE, TILE], gl.float32, _LOGITS)
    for group in gl.static_range(4):
        buffer, phase = _buffer(shared, tile, group // 2)
        if QUANTISED:
            mbarrier.wait(shared.barriers.index(_LOADED + 2 * buffer + group % 2), phase)
            hopper.fence_async_shared()
        elif group % 2 == 0:
            mbarrier.wait(shared.barriers.index(_LOADED + buffer), phase)
        keys = shared.latents.index(buffer).slice(group % 2 * _GROUP, _GROUP, 1).permute((1, 0))
        logits = hopper.warpgroup_mma(
            queries[group], keys, logits, use_acc=group > 0, is_async=True
        )
    rope = shared.ropes.index(_place(tile, _RING)[0]).permute((1, 0))
    return hopper.warpgroup_mma(queries[4], rope, logits, is_async=True)


@gluon.jit
def _sums_in_threads(weights: Value) -> Value:
    """[heads, 4], for the four lanes that hold a head's weights."""
    return gl.sum(gl.sum(gl.reshape(weights, [TILE, 8, 4, 2]), 3), 1)


@gluon.jit
def _softmax(
    shared: _Shared, query: Value, count: Value, scale: Value, QUANTISED: gl.constexpr
) -> None:
    """Weights are relative to a base, which follows the peak only when that has risen far. So the
    sums seldom need rescaling. In the end `decays` has the last decays, the peaks and the totals.
    """
    barriers, queries = shared.barriers, ()
    mbarrier.wait(barriers.index(_QUERY_LOADED), 0)
    passing = shared.latents.index(shared.latents.shape[0] - 1)
    for first in gl.static_range(0, _HALF, _GROUP):
        queries += (passing.slice(first, _GROUP, 1).load(gl.DotOperandLayout(0, _LOGITS, 2)),)
    queries += query[0].slice(0, _GROUP, 1), query[0].slice(_GROUP, _GROUP, 1), query[1]
    hopper.fence_async_shared()
    _signal(barriers.index(_QUERY_READ))
    peak = gl.full([TILE], -float("inf"), gl.float32, gl.SliceLayout(1, _LOGITS))
    base, totals = peak, _sums_in_threads(gl.zeros([TILE, TILE], gl.float32, _LOGITS))
    by_head: gl.constexpr = gl.SliceLayout(1, totals.type.layout)
    for tile in range(gl.cdiv(count, TILE)):
        turn, pending = _place(tile, _RING)[0], _start_logits(shared, queries, tile, QUANTISED)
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
        barrier()  # no warp reads the rope any more
        shared.ropes.index(turn).store(weights.to(shared.ropes.dtype))
        hopper.fence_async_shared()
        _signal(barriers.index(_WEIGHTED + turn))
        totals *= gl.convert_layout(decay, by_head, assert_trivial=True)[:, None]
        totals += _sums_in_threads(weights)
    decay = gl.where(base == peak, 1.0, gl.exp2(base - peak))
    total = gl.convert_layout(gl.sum(totals, 1), decay.type.layout, assert_trivial=True) * decay
    mbarrier.wait(barriers.index(_SUMMED), 0)
    for i in gl.static_range(3):
        shared.decays.index(i).store((decay, peak, total)[i])
    _signal(barriers.index(_FINISHED))


@gluon.jit
def _sum_values(shared: _Shared, count: Value, QUANTISED: gl.constexpr) -> Value:
    barriers, tiles = shared.barriers, gl.cdiv(count, TILE)
    low = gl.zeros([TILE, _HALF], gl.float32, _SUMS)
    high = gl.zeros([TILE, _HALF], gl.float32, _SUMS)
    for tile in range(tiles):
        turn, phase = _place(tile, _RING)
        weights, decays = shared.ropes.index(turn), shared.decays.index(turn)
        first, second = _buffer(shared, tile, 0)[0], _buffer(shared, tile, 1)[0]
        mbarrier.wait(barriers.index(_WEIGHTED + turn), phase)
        if gl.max((_in_each_warp(decays) != 1).to(gl.int32)) != 0:
            decay = decays.load(gl.SliceLayout(1, _SUMS))[:, None]
            low, high = low * decay, high * decay
        # These products are kept for the next tile's softmax, when the tensor cores would be idle.
        # With quantised rows the loader is the slowest role, and needs the buffers sooner.
        if not QUANTISED:
            following, its_phase = _place(tile + 1, _RING)
            mbarrier.wait(barriers.index(_SCORING + following), its_phase, tile + 1 < tiles)
        low = hopper.warpgroup_mma(weights, shared.latents.index(first), low, is_async=True)
        high = hopper.warpgroup_mma(weights, shared.latents.index(second), high, is_async=True)
        low = hopper.warpgroup_mma_wait(1, deps=[low])
        _signal(barriers.index(_FREE + first))
        high = hopper.warpgroup_mma_wait(0, deps=[high])
        _signal(barriers.index(_FREE + second))
    _signal(barriers.index(_SUMMED))
    mbarrier.wait(barriers.index(_FINISHED), 0)
    return low, high


@gluon.jit
def _fetch_query(
    target: Value, query: Value, place: Value, CHANNEL: gl.constexpr, HEADS: gl.constexpr
) -> None:
    base, strides = query
    outer, inner, first_head = place
    heads = first_head + gl.arange(0, TILE, gl.SliceLayout(1, _QUERY))[:, None]
    rows = base + outer * strides[0] + inner * strides[1] + heads.to(gl.int64) * strides[2]
    start_copy(target, rows + CHANNEL + _channels(target.shape[1], _QUERY), heads < HEADS)


@gluon.jit(do_not_specialize=["tokens", "first_row", "k", "span"])
def attend(
    query: Value,
    query_rope: Value,
    key: Value,
    key_rope: Value,
    key_scale: Value,
    slots: Value,
    used: Value,
    sinks: Value,
    out: Value,
    lse: Value,
    max_logits: Value,
    partial_sums: Value,
    partial_weights: Value,
    scale: Value,
    tokens: Value,
    first_row: Value,
    k: Value,
    span: Value,
    HEADS: gl.constexpr,
    STRIDES: gl.constexpr,
) -> None:
    """The queries are (tensor, strides), and STRIDES are those of the three parts of the cache's
    rows. The other tensors are contiguous."""
    blocks: gl.constexpr = (HEADS + TILE - 1) // TILE
    row = (first_row + gl.program_id(0) // blocks).to(gl.int64)
    first_head = gl.program_id(0) % blocks * TILE
    dtype: gl.constexpr = key_rope.dtype.element_ty
    buffers: gl.constexpr = 5 if key_scale is None else 4
    latents = gl.allocate_shared_memory(dtype, [buffers, TILE, _HALF], _SHARED)
    ropes = gl.allocate_shared_memory(dtype, [_RING, TILE, _ROPE], _SHARED)
    tile_slots = gl.allocate_shared_memory(gl.int32, [_RING, TILE], _VECTOR)
    decays = gl.allocate_shared_memory(gl.float32, [_RING, TILE], _VECTOR)
    barriers = gl.allocate_shared_memory(gl.int64, [_FINISHED + 1, 1], mbarrier.MBarrierLayout())
    shared = _Shared(latents, ropes, tile_slots, decays, barriers)
    resident = (
        gl.allocate_shared_memory(dtype, [TILE, _HALF], _SHARED),
        gl.allocate_shared_memory(dtype, [TILE, _ROPE], _SHARED),
    )
    # Each thread's copies arrive by themselves, and the stores of all threads together.
    loads: gl.constexpr = 129 if key_scale is None else 1
    for i in gl.static_range(_FINISHED + 1):
        mbarrier.init(barriers.index(i), loads if i < _FREE else 256 if i == _QUERY_LOADED else 1)
    barrier()

    # The previous kernel only finds the slots, so the query is ready before it ends.
    source = row // tokens, row % tokens, first_head
    _fetch_query(latents.index(buffers - 1), query, source, 0, HEADS)
    _fetch_query(resident[0], query, source, _HALF, HEADS)
    _fetch_query(resident[1], query_rope, source, 0, HEADS)
    async_copy.mbarrier_arrive(barriers.index(_QUERY_LOADED), increment_count=False)

    wait_for_previous_kernel()
    start = gl.program_id(1) * span
    count = gl.maximum(gl.minimum(span, gl.load(used + row) - start), 0)
    slots += row * k + start
    if key_scale is None:
        sums = gl.warp_specialize(
            [
                (_sum_values, (shared, count, key_scale is not None)),
                (_softmax, (shared, resident, count, scale, key_scale is not None)),
                (_load_floats, (shared, (key, key_rope), slots, count, STRIDES)),
            ],
            [4, 4],
            [136, 56],
        )
    else:
        staging, cache = (), (key, key_rope, key_scale)
        for _ in gl.static_range(4):
            staging += (gl.allocate_shared_memory(gl.int32, [TILE, _GROUP // 4], _SHARED_WORDS),)
        staging += (gl.allocate_shared_memory(gl.float32, [TILE, 4], _MATRIX),)
        sums = gl.warp_specialize(
            [
                (_sum_values, (shared, count, key_scale is not None)),
                (_softmax, (shared, resident, count, scale, key_scale is not None)),
                (_load_quantised, (shared, staging, cache, slots, count, STRIDES)),
            ],
            [4, 4],
            [128, 64],
        )

    by_head: gl.constexpr = gl.SliceLayout(1, _SUMS)
    decay = decays.index(0).load(by_head)
    peak, total = decays.index(1).load(by_head), decays.index(2).load(by_head)
    heads = first_head + gl.arange(0, TILE, by_head)
    real, place = heads < HEADS, row * HEADS + heads
    if count > 0:  # `used` ends at a key, so the query has one
        peak = gl.maximum(peak, LEAST_PEAK)
    if partial_sums is not None:
        place = (place - first_row.to(gl.int64) * HEADS) * gl.num_programs(1) + gl.program_id(1)
        gl.store(partial_weights + 2 * place, peak, real)
        gl.store(partial_weights + 2 * place + 1, total, real)
        items = place[:, None] * _LATENT + _channels(_HALF, _SUMS)
        for half in gl.static_range(2):
            gl.store(
                partial_sums + items + half * _HALF, sums[half] * decay[:, None], real[:, None]
            )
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
            latents.index(half).store((sums[half] * share).to(dtype))
        heads = first_head + gl.arange(0, TILE, gl.SliceLayout(1, _QUERY))[:, None]
        items = (row * HEADS + heads) * _LATENT + _channels(_HALF, _QUERY)
        for half in gl.static_range(2):
            gl.store(out + items + half * _HALF, latents.index(half).load(_QUERY), heads < HEADS)
