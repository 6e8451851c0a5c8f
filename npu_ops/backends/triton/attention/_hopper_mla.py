"""sparse_attention's kernel for absorbed MLA on Hopper: its loaders, on _hopper.py's pipeline.

A tile's rope lies where its weights will, which replace it.
"""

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
    WORDS,
    Shared,
    channels,
    free_buffer,
    in_ring,
    signal,
)
from npu_ops.backends.triton.views import Value

_ROPE = gl.constexpr(64)
_MATRIX = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_FROM_FP8 = gl.constexpr(
    "{ .reg .b16 a, b, c, d; .reg .b32 low, high; mov.b32 {a, b}, $4;"
    "cvt.rn.f16x2.e4m3x2 low, a; cvt.rn.f16x2.e4m3x2 high, b;"
    "mov.b32 {a, b}, low; mov.b32 {c, d}, high;"
    "cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; cvt.f32.f16 $2, c; cvt.f32.f16 $3, d; }"
)


@gluon.jit
def _slots(slots: Value, tile: Value, count: Value) -> Value:
    columns = tile * TILE + gl.arange(0, TILE, gl.SliceLayout(1, FLOATS))
    return gl.load(slots + columns, columns < count, -1)


@gluon.jit
def _fetch(
    target: Value, base: Value, slots: Value, STRIDE: gl.constexpr, layout: gl.constexpr = FLOATS
) -> None:
    """A masked row arrives as zeros."""
    slots = gl.convert_layout(slots, gl.SliceLayout(1, layout), assert_trivial=True)
    rows = (base + slots.to(gl.int64) * STRIDE)[:, None]
    start_copy(target, rows + channels(target.shape[1], layout), (slots >= 0)[:, None])


@gluon.jit
def _fetch_rope(
    shared: Shared, key_rope: Value, tile: Value, slots: Value, STRIDE: gl.constexpr
) -> None:
    turn = in_ring(tile, RING)[0]
    _fetch(shared.weights.index(turn), key_rope, slots, STRIDE)
    shared.slots.index(turn).store(slots)


@gluon.jit
def _load_floats(
    shared: Shared, cache: Value, slots: Value, count: Value, strides: gl.constexpr
) -> None:
    key, key_rope = cache
    coming = _slots(slots, 0, count)
    for tile in range(gl.cdiv(count, TILE)):
        rows, coming = coming, _slots(slots, tile + 1, count)
        for half in gl.static_range(2):
            buffer = free_buffer(shared, tile, half)
            loaded = shared.barriers.index(LOADED + buffer)
            _fetch(shared.latents.index(buffer), key + half * HALF, rows, strides[0])
            if half == 0:
                _fetch_rope(shared, key_rope, tile, rows, strides[1])
            async_copy.mbarrier_arrive(loaded, increment_count=False)
            signal(loaded)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _fetch_codes(
    staging: Value, cache: Value, slots: Value, group: gl.constexpr, strides: gl.constexpr
) -> None:
    """The scales come with the second group, when the last tile's have been read."""
    key, _, scales = cache
    words = key.to(gl.pointer_type(gl.int32)) + group * (GROUP // 4)
    _fetch(staging[group], words, slots, strides[0] // 4, CODES)
    if group == 1:
        _fetch(staging[4], scales, slots, strides[2], CODES)
    async_copy.commit_group()


@gluon.jit
def _scales_by_group(staged: Value) -> Value:
    even, odd = gl.split(gl.reshape(staged.load(WORDS), [TILE, 2, 2]))
    pairs, scales = (gl.split(even), gl.split(odd)), ()
    by_row: gl.constexpr = gl.SliceLayout(1, WORDS)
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
    return gl.reshape(gl.join(even, odd), [TILE, GROUP]).to(dtype)


@gluon.jit
def _load_quantised(
    shared: Shared, staging: Value, cache: Value, slots: Value, count: Value, strides: gl.constexpr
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
        scales, words = _scales_by_group(staging[4]), staging[0].load(WORDS)
        rows, coming = coming, _slots(slots, tile + 2, count)
        for group in gl.static_range(4):
            if group % 2 == 0:
                buffer = free_buffer(shared, tile, group // 2)
            values = _dequantised(words, scales[group], key.dtype.element_ty, shared.latents.dtype)
            shared.latents.index(buffer).slice(group % 2 * GROUP, GROUP, 1).store(values)
            if group == 1 or group == 2:
                async_copy.wait_group(2)  # for the next group
            barrier()
            mbarrier.arrive(shared.barriers.index(LOADED + 2 * buffer + group % 2))
            if group < 3:
                words = staging[group + 1].load(WORDS)
            if group == 2:
                _fetch_rope(shared, key_rope, tile + 1, rows, strides[1])
            _fetch_codes(staging, cache, rows, group, strides)
    async_copy.wait_group(0)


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
    source = row // tokens, row % tokens, first_head
    ropes = gl.allocate_shared_memory(key_rope.dtype.element_ty, [TILE, _ROPE], SHARED)
    pipeline.fetch_query(ropes, query_rope, source, 0, HEADS)
    shared, half = pipeline.start(query, source, HEADS, key_scale is not None)

    wait_for_previous_kernel()
    start = gl.program_id(1) * span
    count = gl.maximum(gl.minimum(span, gl.load(used + row) - start), 0)
    slots += row * k + start
    tiles = gl.cdiv(count, TILE)
    if key_scale is None:
        sums = gl.warp_specialize(
            [
                (pipeline.sum_values, (shared, tiles, key_scale is not None)),
                (pipeline.softmax, (shared, (half, ropes), tiles, scale, key_scale is not None)),
                (_load_floats, (shared, (key, key_rope), slots, count, STRIDES)),
            ],
            [4, 4],
            [136, 56],
        )
    else:
        staging, cache = (), (key, key_rope, key_scale)
        for _ in gl.static_range(4):
            staging += (gl.allocate_shared_memory(gl.int32, [TILE, GROUP // 4], SHARED_WORDS),)
        staging += (gl.allocate_shared_memory(gl.float32, [TILE, 4], _MATRIX),)
        sums = gl.warp_specialize(
            [
                (pipeline.sum_values, (shared, tiles, key_scale is not None)),
                (pipeline.softmax, (shared, (half, ropes), tiles, scale, key_scale is not None)),
                (_load_quantised, (shared, staging, cache, slots, count, STRIDES)),
            ],
            [4, 4],
            [128, 64],
        )
    results, partials = (out, lse, max_logits, sinks), (partial_sums, partial_weights)
    has_keys = count > 0  # `used` ends at a key
    pipeline.finish(shared, sums, results, partials, (row, first_row, first_head), has_keys, HEADS)
