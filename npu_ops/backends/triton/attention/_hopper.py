"""Absorbed MLA on Hopper, in Triton's Gluon dialect.

The portable kernel runs at half of this one's rate. Its compiler has both warpgroups compute
all the logits, and starts a tile's loads only after the tile before is done. Here each warpgroup
takes half of the keys and then half of the channels, while the next tile arrives.
"""

import math

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from npu_ops.backends.triton.attention.flash import LEAST_PEAK
from npu_ops.backends.triton.views import Value

TILE = gl.constexpr(64)  # heads and keys
_LATENT, _ROPE, _GROUP = gl.constexpr(512), gl.constexpr(64), gl.constexpr(128)
_LOG2_OF_E = gl.constexpr(math.log2(math.e))
_FLOATS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
_CODES = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [8, 1], [1, 0]))
_LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))
_SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
# Triton has renamed both since 3.6.
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
_start_copy = getattr(async_copy, "async_load", async_copy.async_copy_global_to_shared)


@gluon.jit
def _channels(WIDTH: gl.constexpr, layout: gl.constexpr) -> Value:
    return gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _slots(slots: Value, first: Value, stop: Value, layout: gl.constexpr) -> Value:
    columns = first + gl.arange(0, TILE, layout)
    return gl.load(slots + columns, columns < stop, -1)


@gluon.jit
def _fetch(target: Value, base: Value, slots: Value, STRIDE: gl.constexpr) -> None:
    """A masked row arrives as zeros."""
    rows = (base + slots.to(gl.int64) * STRIDE)[:, None]
    _start_copy(target, rows + _channels(target.shape[1], _FLOATS), (slots >= 0)[:, None])


@gluon.jit
def _fetch_codes(
    key: Value, scales: Value, slots: Value, STRIDE: gl.constexpr, SCALE_STRIDE: gl.constexpr
) -> Value:
    slots = gl.convert_layout(slots, gl.SliceLayout(1, _CODES), assert_trivial=True)[:, None]
    rows, groups = key + slots.to(gl.int64) * STRIDE + _channels(_GROUP, _CODES), ()
    for i in gl.static_range(4):
        scale = gl.load(scales + slots.to(gl.int64) * SCALE_STRIDE + i, slots >= 0, 0.0)
        groups += ((gl.load(rows + i * _GROUP, slots >= 0, 0.0), scale),)
    return groups


@gluon.jit
def _decode(target: Value, groups: Value) -> None:
    for i in gl.static_range(4):
        codes, scale = groups[i]
        target.slice(i * _GROUP, _GROUP, 1).store((codes.to(gl.float32) * scale).to(target.dtype))


@gluon.jit
def _query(
    query: Value,
    outer: Value,
    inner: Value,
    first_head: Value,
    HEADS: gl.constexpr,
    WIDTH: gl.constexpr,
) -> Value:
    base, strides = query
    heads = first_head + gl.arange(0, TILE, gl.SliceLayout(1, _FLOATS))[:, None]
    rows = base + outer * strides[0] + inner * strides[1] + heads.to(gl.int64) * strides[2]
    items = gl.load(rows + _channels(WIDTH, _FLOATS) * strides[3], heads < HEADS, 0.0)
    return gl.allocate_shared_memory(items.dtype, [TILE, WIDTH], _SHARED, items)


@gluon.jit(do_not_specialize=["tokens", "k", "span"])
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
    partial_sums: Value,
    partial_weights: Value,
    scale: Value,
    tokens: Value,
    k: Value,
    span: Value,
    HEADS: gl.constexpr,
    KEY_STRIDE: gl.constexpr,
    ROPE_STRIDE: gl.constexpr,
    SCALE_STRIDE: gl.constexpr,
) -> None:
    """The queries are (tensor, strides). The other tensors but the cache are contiguous."""
    blocks: gl.constexpr = (HEADS + TILE - 1) // TILE
    row, first_head = (gl.program_id(0) // blocks).to(gl.int64), gl.program_id(0) % blocks * TILE
    start = gl.program_id(1) * span
    stop = gl.minimum(start + span, gl.load(used + row))
    slots += row * k
    dtype: gl.constexpr = key_rope.dtype.element_ty
    by_row: gl.constexpr = gl.SliceLayout(1, _FLOATS)
    latents = gl.allocate_shared_memory(dtype, [2, TILE, _LATENT], _SHARED)
    ropes = gl.allocate_shared_memory(dtype, [2, TILE, _ROPE], _SHARED)
    shared_weights = gl.allocate_shared_memory(dtype, [TILE, TILE], _SHARED)

    coming = _slots(slots, start, stop, by_row)
    _fetch(ropes.index(0), key_rope, coming, ROPE_STRIDE)
    if key_scale is None:
        _fetch(latents.index(0), key, coming, KEY_STRIDE)
    else:
        _decode(latents.index(0), _fetch_codes(key, key_scale, coming, KEY_STRIDE, SCALE_STRIDE))
    async_copy.commit_group()
    coming = _slots(slots, start + TILE, stop, by_row)
    query_tile = _query(query, row // tokens, row % tokens, first_head, HEADS, _LATENT)
    rope_tile = _query(query_rope, row // tokens, row % tokens, first_head, HEADS, _ROPE)

    peak = gl.full([TILE], -float("inf"), gl.float32, gl.SliceLayout(1, _LOGITS))
    totals = gl.zeros(
        [TILE, TILE], gl.float32, _LOGITS
    )  # summed at the end, which spares a barrier
    sums, now = gl.zeros([TILE, _LATENT], gl.float32, _SUMS), 0
    for first in range(start, stop, TILE):
        async_copy.wait_group(0)
        hopper.fence_async_shared()
        _barrier()
        logits = gl.zeros([TILE, TILE], gl.float32, _LOGITS)
        logits = hopper.warpgroup_mma(
            query_tile, latents.index(now).permute((1, 0)), logits, use_acc=False, is_async=True
        )
        logits = hopper.warpgroup_mma(
            rope_tile, ropes.index(now).permute((1, 0)), logits, is_async=True
        )

        seen = _slots(slots, first, stop, gl.SliceLayout(0, _LOGITS))
        _fetch(ropes.index(1 - now), key_rope, coming, ROPE_STRIDE)
        if key_scale is None:
            _fetch(latents.index(1 - now), key, coming, KEY_STRIDE)
        else:
            groups = _fetch_codes(key, key_scale, coming, KEY_STRIDE, SCALE_STRIDE)
        async_copy.commit_group()
        coming = _slots(slots, first + 2 * TILE, stop, by_row)

        logits = hopper.warpgroup_mma_wait(0, deps=[logits])
        logits = gl.where(seen[None, :] >= 0, logits * (scale * _LOG2_OF_E), -float("inf"))
        earlier_peak, peak = peak, gl.maximum(peak, gl.max(logits, 1))
        base = gl.where(peak == -float("inf"), 0.0, peak)
        weights, decay = gl.exp2(logits - base[:, None]), gl.exp2(earlier_peak - base)
        shared_weights.store(weights.to(dtype))
        totals = totals * decay[:, None] + weights
        sums *= gl.convert_layout(decay, gl.SliceLayout(1, _SUMS), assert_trivial=True)[:, None]
        hopper.fence_async_shared()
        _barrier()
        adding = hopper.warpgroup_mma(shared_weights, latents.index(now), sums, is_async=True)
        if key_scale is not None:
            _decode(latents.index(1 - now), groups)
        sums, now = hopper.warpgroup_mma_wait(0, deps=[adding]), 1 - now
    async_copy.wait_group(0)

    total = gl.convert_layout(gl.sum(totals, 1), gl.SliceLayout(1, _SUMS))
    largest = gl.convert_layout(peak, gl.SliceLayout(1, _SUMS))
    if start < stop:  # `used` ends at a key, so the query has one
        largest = gl.maximum(largest, LEAST_PEAK)
    heads = first_head + gl.arange(0, TILE, gl.SliceLayout(1, _SUMS))
    real, place = heads < HEADS, (row * HEADS + heads) * gl.num_programs(1) + gl.program_id(1)
    if partial_sums is not None:
        gl.store(partial_weights + 2 * place, largest, real)
        gl.store(partial_weights + 2 * place + 1, total, real)
        gl.store(
            partial_sums + place[:, None] * _LATENT + _channels(_LATENT, _SUMS), sums, real[:, None]
        )
    else:
        if lse is not None:
            gl.store(lse + place, (largest + gl.log2(total)) / _LOG2_OF_E, real)
        empty, no_share = total == 0, gl.where(largest == -float("inf"), 0.0, float("nan"))
        if sinks is not None:
            total += gl.exp2(gl.load(sinks + heads, real).to(gl.float32) * _LOG2_OF_E - largest)
        # Through shared memory, so that the stores are 16 bytes wide.
        query_tile.store((sums * gl.where(empty, no_share, 1 / total)[:, None]).to(dtype))
        heads = first_head + gl.arange(0, TILE, by_row)[:, None]
        items = (row * HEADS + heads) * _LATENT + _channels(_LATENT, _FLOATS)
        gl.store(out + items, query_tile.load(_FLOATS), heads < HEADS)
