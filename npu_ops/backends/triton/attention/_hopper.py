"""Absorbed MLA on Hopper, in Triton's Gluon dialect.

A program takes 64 heads of one query. Its warps have three roles, which work on different tiles of
64 rows at the same time, through two buffers in shared memory:

- the loader gathers a tile's rows, and dequantises them;
- the softmax warps multiply the query by them, and turn the logits into weights;
- the summing warps multiply the weights by the same rows, and hold the output in registers.

A buffer is handed on in halves of its channels. The rope goes with the second half.
"""

import math

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from npu_ops.backends.triton._gluon import barrier, start_copy, wait_for_previous_kernel
from npu_ops.backends.triton.attention.flash import LEAST_PEAK
from npu_ops.backends.triton.views import Value

TILE = gl.constexpr(64)  # heads and keys
_LATENT, _ROPE, _GROUP = gl.constexpr(512), gl.constexpr(64), gl.constexpr(128)
_HALF = gl.constexpr(256)
_LOG2_OF_E = gl.constexpr(math.log2(math.e))
_QUERY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
_FLOATS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
# Four lanes a row, so that the stores of dequantised values have no bank conflict.
_WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))
_LINES = gl.constexpr(gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0]))
_LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 128, 16]))
_SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# The first of each kind of barrier: one for each half of a buffer, for each buffer, or one in all.
_LOADED, _FREE, _SCORED, _DECAYED, _WEIGHTED = map(gl.constexpr, (0, 4, 8, 10, 12))
_QUERY_LOADED, _FINISHED = gl.constexpr(14), gl.constexpr(15)
_FROM_FP8 = gl.constexpr(
    "{ .reg .b16 a, b, c, d; .reg .b32 low, high; mov.b32 {a, b}, $4;"
    "cvt.rn.f16x2.e4m3x2 low, a; cvt.rn.f16x2.e4m3x2 high, b;"
    "mov.b32 {a, b}, low; mov.b32 {c, d}, high;"
    "cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d; }"
)


@gluon.jit
def _channels(WIDTH: gl.constexpr, layout: gl.constexpr) -> Value:
    return gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _slots(slots: Value, tile: Value, count: Value, layout: gl.constexpr) -> Value:
    columns = tile * TILE + gl.arange(0, TILE, layout)
    return gl.load(slots + columns, columns < count, -1)


@gluon.jit
def _signal(target: Value) -> None:
    """Once all warps of this role have come this far."""
    barrier()
    mbarrier.arrive(target)


@gluon.jit
def _fetch(target: Value, base: Value, slots: Value, STRIDE: gl.constexpr) -> None:
    """A masked row arrives as zeros."""
    rows = (base + slots.to(gl.int64) * STRIDE)[:, None]
    start_copy(target, rows + _channels(target.shape[1], _FLOATS), (slots >= 0)[:, None])


@gluon.jit
def _prefetch(cache: Value, slots: Value, strides: gl.constexpr) -> None:
    """Bring quantised rows into L2."""
    key, key_rope, _ = cache
    slots = gl.convert_layout(slots, gl.SliceLayout(1, _LINES), assert_trivial=True)
    slots, lanes = gl.maximum(slots, 0).to(gl.int64)[:, None], _channels(4, _LINES)
    values = (key + slots * strides[0]).to(gl.int64)
    rope = (key_rope + slots * strides[1]).to(gl.int64)
    ends = gl.where(lanes < 2, values + (_LATENT - 1), rope + (lanes - 2) * (2 * _ROPE - 1))
    code: gl.constexpr = "prefetch.global.L2 [$1]; // $0"
    gl.inline_asm_elementwise(code, "=r,l", [values + lanes * 128], gl.int32, False, 1)
    gl.inline_asm_elementwise(code, "=r,l", [ends], gl.int32, False, 1)


@gluon.jit
def _fetch_quantised(cache: Value, slots: Value, strides: gl.constexpr) -> Value:
    """Return each group's words and scales. Single bytes would each take a register."""
    key, _, scales = cache
    slots, groups = slots.to(gl.int64)[:, None], ()
    scales = gl.load(scales + slots * strides[2] + _channels(4, _WORDS), slots >= 0, 0.0)
    even, odd = gl.split(gl.reshape(scales, [TILE, 2, 2]))
    pairs = gl.split(even), gl.split(odd)
    words = key.to(gl.pointer_type(gl.int32)) + slots * (strides[0] // 4)
    for i in gl.static_range(4):
        own = gl.load(words + i * (_GROUP // 4) + _channels(_GROUP // 4, _WORDS), slots >= 0, 0)
        scale = gl.convert_layout(
            pairs[i % 2][i // 2], gl.SliceLayout(1, _WORDS), assert_trivial=True
        )
        groups += ((own, scale[:, None]),)
    return groups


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
def _load_floats(
    shared: Value, cache: Value, slots: Value, count: Value, strides: gl.constexpr
) -> None:
    _, _, latents, ropes, tile_slots, _, barriers = shared
    key, key_rope = cache
    coming = _slots(slots, 0, count, gl.SliceLayout(1, _FLOATS))
    for tile in range(gl.cdiv(count, TILE)):
        buffer, rows = tile % 2, coming
        coming = _slots(slots, tile + 1, count, gl.SliceLayout(1, _FLOATS))
        for half in gl.static_range(2):
            own = 2 * buffer + half
            mbarrier.wait(barriers.index(_FREE + own), (tile // 2 + 1) % 2)
            _fetch(latents.index(own), key + half * _HALF, rows, strides[0])
            if half == 1:
                _fetch(ropes.index(buffer), key_rope, rows, strides[1])
                tile_slots.index(buffer).store(rows)
            async_copy.mbarrier_arrive(barriers.index(_LOADED + own), increment_count=False)
        _signal(barriers.index(_LOADED + 2 * buffer + 1))
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _load_quantised(
    shared: Value,
    cache: Value,
    slots: Value,
    count: Value,
    strides: gl.constexpr,
) -> None:
    """The next tile's bytes wait in registers for a free buffer, and before that in L2."""
    _, _, latents, ropes, tile_slots, _, barriers = shared
    key, key_rope, _ = cache
    by_row: gl.constexpr = gl.SliceLayout(1, _WORDS)
    first, coming = _slots(slots, 0, count, by_row), _slots(slots, 1, count, by_row)
    groups = _fetch_quantised(cache, first, strides)
    _prefetch(cache, coming, strides)
    for tile in range(gl.cdiv(count, TILE)):
        buffer, later = tile % 2, _slots(slots, tile + 2, count, by_row)
        rows = _slots(slots, tile, count, gl.SliceLayout(1, _FLOATS))
        for half in gl.static_range(2):
            own = 2 * buffer + half
            mbarrier.wait(barriers.index(_FREE + own), (tile // 2 + 1) % 2)
            if half == 1:
                _fetch(ropes.index(buffer), key_rope, rows, strides[1])
                tile_slots.index(buffer).store(rows)
                async_copy.mbarrier_arrive(barriers.index(_LOADED + own), increment_count=False)
            for i in gl.static_range(2):
                words, scale = groups[2 * half + i]
                values = _dequantised(words, scale, key.dtype.element_ty, latents.dtype)
                latents.index(own).slice(i * _GROUP, _GROUP, 1).store(values)
            _signal(barriers.index(_LOADED + own))
            if half == 0:
                _prefetch(cache, coming, strides)
        groups = _fetch_quantised(cache, coming, strides)
        coming = later
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _softmax(shared: Value, count: Value, scale: Value, QUANTISED: gl.constexpr) -> None:
    """A tile's weights replace its rope. `factors` has the two decays, the peaks and the totals."""
    queries, query_ropes, latents, ropes, tile_slots, factors, barriers = shared
    peak = gl.full([TILE], -float("inf"), gl.float32, gl.SliceLayout(1, _LOGITS))
    total = gl.zeros([TILE], gl.float32, gl.SliceLayout(1, _LOGITS))
    mbarrier.wait(barriers.index(_QUERY_LOADED), 0)
    hopper.fence_async_shared()
    for tile in range(gl.cdiv(count, TILE)):
        buffer = tile % 2
        logits = gl.zeros([TILE, TILE], gl.float32, _LOGITS)
        for half in gl.static_range(2):
            mbarrier.wait(barriers.index(_LOADED + 2 * buffer + half), tile // 2 % 2)
            if QUANTISED:
                hopper.fence_async_shared()
            keys = latents.index(2 * buffer + half).permute((1, 0))
            own = queries.slice(half * _HALF, _HALF, 1)
            logits = hopper.warpgroup_mma(own, keys, logits, use_acc=half > 0, is_async=True)
        rope = ropes.index(buffer).permute((1, 0))
        logits = hopper.warpgroup_mma(query_ropes, rope, logits, is_async=True)
        logits = hopper.warpgroup_mma_wait(0, deps=[logits])
        mbarrier.arrive(barriers.index(_SCORED + buffer))
        rows = tile_slots.index(buffer).load(gl.SliceLayout(0, _LOGITS))
        logits = gl.where(rows[None, :] >= 0, logits * (scale * _LOG2_OF_E), -float("inf"))
        earlier_peak, peak = peak, gl.maximum(peak, gl.max(logits, 1))
        base = gl.where(peak == -float("inf"), 0.0, peak)
        decay = gl.exp2(earlier_peak - base)
        factors.index(buffer).store(decay)
        _signal(barriers.index(_DECAYED + buffer))  # also, no warp reads the rope any more
        weights = gl.exp2(logits - base[:, None])
        ropes.index(buffer).store(weights.to(ropes.dtype))
        hopper.fence_async_shared()
        _signal(barriers.index(_WEIGHTED + buffer))
        total = total * decay + gl.sum(weights, 1)
    factors.index(2).store(peak)
    factors.index(3).store(total)
    _signal(barriers.index(_FINISHED))


@gluon.jit
def _fetch_query(
    target: Value, query: Value, outer: Value, inner: Value, first_head: Value, HEADS: gl.constexpr
) -> None:
    base, strides = query
    heads = first_head + gl.arange(0, TILE, gl.SliceLayout(1, _QUERY))[:, None]
    rows = base + outer * strides[0] + inner * strides[1] + heads.to(gl.int64) * strides[2]
    start_copy(target, rows + _channels(target.shape[1], _QUERY), heads < HEADS)


@gluon.jit
def _sum_values(shared: Value, count: Value, QUANTISED: gl.constexpr) -> Value:
    _, _, latents, ropes, _, factors, barriers = shared
    low, high = (
        gl.zeros([TILE, _HALF], gl.float32, _SUMS),
        gl.zeros([TILE, _HALF], gl.float32, _SUMS),
    )
    for tile in range(gl.cdiv(count, TILE)):
        buffer, phase = tile % 2, tile // 2 % 2
        mbarrier.wait(barriers.index(_DECAYED + buffer), phase)
        decay = factors.index(buffer).load(gl.SliceLayout(1, _SUMS))[:, None]
        low, weights = low * decay, ropes.index(buffer)
        mbarrier.wait(barriers.index(_WEIGHTED + buffer), phase)
        low = hopper.warpgroup_mma(weights, latents.index(2 * buffer), low, is_async=True)
        high *= decay
        low = hopper.warpgroup_mma_wait(0, deps=[low])
        _signal(barriers.index(_FREE + 2 * buffer))
        # The second half is kept for the next tile's softmax, when the tensor cores would be idle.
        # With quantised rows the loader is the slowest role, and needs the buffer sooner.
        if not QUANTISED:
            following = tile + 1
            mbarrier.wait(
                barriers.index(_SCORED + following % 2),
                following // 2 % 2,
                following * TILE < count,
            )
        high = hopper.warpgroup_mma(weights, latents.index(2 * buffer + 1), high, is_async=True)
        high = hopper.warpgroup_mma_wait(0, deps=[high])
        _signal(barriers.index(_FREE + 2 * buffer + 1))
    mbarrier.wait(barriers.index(_FINISHED), 0)
    return low, high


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
    queries = gl.allocate_shared_memory(dtype, [TILE, _LATENT], _SHARED)
    query_ropes = gl.allocate_shared_memory(dtype, [TILE, _ROPE], _SHARED)
    latents = gl.allocate_shared_memory(dtype, [4, TILE, _HALF], _SHARED)
    ropes = gl.allocate_shared_memory(dtype, [2, TILE, _ROPE], _SHARED)
    factors = gl.allocate_shared_memory(gl.float32, [4, TILE], _VECTOR)
    barriers = gl.allocate_shared_memory(gl.int64, [_FINISHED + 1, 1], mbarrier.MBarrierLayout())
    tile_slots = gl.allocate_shared_memory(gl.int32, [2, TILE], _VECTOR)
    shared = queries, query_ropes, latents, ropes, tile_slots, factors, barriers
    # Each thread's copies arrive by themselves, and the stores of all threads together.
    loads: gl.constexpr = (128, 129) if key_scale is None else (1, 129)
    for i in gl.static_range(_FINISHED + 1):
        mbarrier.init(
            barriers.index(i), loads[i % 2] if i < _FREE else 256 if i == _QUERY_LOADED else 1
        )
    barrier()

    # The previous kernel only finds the slots, so the query is ready before it ends.
    _fetch_query(queries, query, row // tokens, row % tokens, first_head, HEADS)
    _fetch_query(query_ropes, query_rope, row // tokens, row % tokens, first_head, HEADS)
    async_copy.mbarrier_arrive(barriers.index(_QUERY_LOADED), increment_count=False)

    wait_for_previous_kernel()
    start = gl.program_id(1) * span
    count = gl.maximum(gl.minimum(span, gl.load(used + row) - start), 0)
    slots += row * k + start
    if key_scale is None:
        sums = gl.warp_specialize(
            [
                (_sum_values, (shared, count, key_scale is not None)),
                (_softmax, (shared, count, scale, key_scale is not None)),
                (_load_floats, (shared, (key, key_rope), slots, count, STRIDES)),
            ],
            [4, 4],
            [104, 56],
        )
    else:
        sums = gl.warp_specialize(
            [
                (_sum_values, (shared, count, key_scale is not None)),
                (_softmax, (shared, count, scale, key_scale is not None)),
                (
                    _load_quantised,
                    (shared, (key, key_rope, key_scale), slots, count, STRIDES),
                ),
            ],
            [4, 4],
            [72, 120],
        )

    by_head: gl.constexpr = gl.SliceLayout(1, _SUMS)
    peak, total = factors.index(2).load(by_head), factors.index(3).load(by_head)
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
            gl.store(partial_sums + items + half * _HALF, sums[half], real[:, None])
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
        share = gl.where(empty, no_share, 1 / total)[:, None]
        for half in gl.static_range(2):
            queries.slice(half * _HALF, _HALF, 1).store((sums[half] * share).to(dtype))
        heads = first_head + gl.arange(0, TILE, gl.SliceLayout(1, _QUERY))[:, None]
        items = (row * HEADS + heads) * _LATENT + _channels(_LATENT, _QUERY)
        gl.store(out + items, queries.load(_QUERY), heads < HEADS)
