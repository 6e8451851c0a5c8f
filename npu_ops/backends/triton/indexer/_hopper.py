"""The indexer's scores for quantised keys of 128 channels on Hopper, in Triton's Gluon dialect.

It does what the portable kernel does, in few enough registers that three to five programs share a
multiprocessor. One program's products then overlap the others' sums over heads.
"""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from npu_ops.backends.triton._gluon import barrier, start_copy, wait_for_previous_kernel
from npu_ops.backends.triton.indexer import groups
from npu_ops.backends.triton.indexer._hopper_operands import (
    FP8_GAIN,
    KEY_LANES,
    KEY_WARPS,
    converted_keys,
    converted_queries,
)
from npu_ops.backends.triton.indexer.groups import Form, Operands, Wave
from npu_ops.backends.triton.rows import Batch, Side
from npu_ops.backends.triton.views import Value, at, restored

_TILE, _WIDTH, _STAGES = gl.constexpr(64), gl.constexpr(128), gl.constexpr(3)
_LANES = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_BYTES = gl.constexpr(gl.BlockedLayout([1, 16], [4, 8], [4, 1], [1, 0]))
_WORDS = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))  # of MXFP4
_SHARED_WORDS = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_SHARED_BYTES = gl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=8, rank=2))
_SHARED_HALVES = gl.constexpr(gl.NVMMASharedLayout(128, element_bitwidth=16, rank=2))
_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# Four neighbouring lanes hold the same two keys. For the results each takes one token.
_RESULTS = gl.constexpr(
    gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], *KEY_LANES], KEY_WARPS, [], [64, 4])
)


@gluon.jit
def _find_page(keys: Side, request: Value, first: Value, stop: Value) -> Value:
    """The result is not checked here, so that nothing waits for the load until it is needed."""
    page = 0 * request if keys.packed else request
    if keys.table is not None:
        page = gl.load(at(keys.table, request, first // keys.page_size.value), first < stop, -1)
    return page


@gluon.jit
def _fetch(
    buffers: Value,
    stage: Value,
    keys: Side,
    given: Operands,
    page: Value,
    first_key: Value,
    first: Value,
    stop: Value,
) -> Value:
    """Start to copy a tile's keys and scales. Return 1 if it is on a page, or else 0."""
    paged = (page >= 0) & (page < restored(keys.outer))
    slot = first % keys.page_size.value if keys.table is not None else first_key + first
    count = gl.where(paged, stop - first, 0)
    width: gl.constexpr = buffers[0].shape[2]
    layout: gl.constexpr = _BYTES if width == _WIDTH else _WORDS
    rows = gl.arange(0, _TILE, gl.SliceLayout(1, layout))[:, None]
    channels = gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
    keys_at = gl.multiple_of(at(given.key, page, slot) + (rows * width + channels), [16, 16])
    start_copy(buffers[0].index(stage), keys_at, rows < count)
    at_once: gl.constexpr = 32 // buffers[1].dtype.primitive_bitwidth  # a copy is 4 bytes or more
    items = gl.arange(0, _TILE, gl.BlockedLayout([at_once], [32], [4], [0]))
    scales = gl.multiple_of(at(given.key_scale, page, slot) + items, 4)
    start_copy(buffers[1].index(stage), scales, items < (count + at_once - 1) // at_once * at_once)
    async_copy.commit_group()
    return paged.to(gl.int32)


@gluon.jit
def score(
    batch: Batch,
    given: Operands,
    form: Form,
    scores: Value,
    ranges: Value,
    wave: Wave,
) -> None:
    """The keys of a tile, and their scales, are contiguous."""
    wait_for_previous_kernel()
    place, count, bounds, keys = groups.plan(
        batch, form, scores, ranges, wave, gl.arange(0, 128, _LANES)
    )
    outer, inner, request, first_key, scores = place
    _, first_tile, stop = keys
    stored: gl.constexpr = given.key.base.dtype.element_ty
    fast: gl.constexpr = given.rounding == "fast"
    widens: gl.constexpr = stored != gl.int8 and not fast
    converts: gl.constexpr = widens or form.is_mxfp4
    is_fp8: gl.constexpr = stored == gl.float8e4nv or (form.is_mxfp4 and fast)
    width: gl.constexpr = _WIDTH // 8 if form.is_mxfp4 else _WIDTH  # in stored items
    layout: gl.constexpr = _WORDS if form.is_mxfp4 else _BYTES
    columns: gl.constexpr = form.tokens * form.padded_heads
    product: gl.constexpr = gl.NVMMADistributedLayout(
        [3, 0], [4, 1], [16, columns, 16 if widens else 32]
    )
    if first_tile < stop:
        buffers = (
            gl.allocate_shared_memory(
                stored, [_STAGES, _TILE, width], _SHARED_WORDS if form.is_mxfp4 else _SHARED_BYTES
            ),
            gl.allocate_shared_memory(
                given.key_scale.base.dtype.element_ty, [_STAGES, _TILE], _VECTOR
            ),
        )
        pages, paged = (), 0  # bit i says whether the tile i ahead is on a page
        for i in gl.static_range(_STAGES):
            pages += (_find_page(batch.keys, request, first_tile + i * _TILE, stop),)
        for i in gl.static_range(_STAGES - 1):
            paged |= (
                _fetch(
                    buffers, i, batch.keys, given, pages[i], first_key, first_tile + i * _TILE, stop
                )
                << i
            )
        page = pages[_STAGES - 1]

        by_column = gl.arange(0, columns, gl.SliceLayout(0, product))
        heads = gl.arange(0, columns, gl.SliceLayout(1, layout))[:, None]
        channels = gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
        own = groups.load_queries(given, form, outer, inner, count, heads, channels)
        factors = groups.load_factors(
            given, form, outer, inner, count, gl.arange(0, columns, _LANES), is_fp8
        )
        if converts:
            own, query_scales = converted_queries(own, form.is_mxfp4, fast)
            if not widens:
                factors *= gl.convert_layout(query_scales, _LANES) / (FP8_GAIN * FP8_GAIN)
        queries = gl.allocate_shared_memory(
            own.dtype, own.shape, _SHARED_HALVES if widens else _SHARED_BYTES, own
        )
        factors = gl.convert_layout(factors, by_column.type.layout)
        lanes = gl.arange(0, _TILE, gl.SliceLayout(1, _RESULTS))[:, None]
        tokens = gl.arange(0, 4, gl.SliceLayout(0, _RESULTS))[None, :]
        starts, ends = groups.bounds_of(bounds, tokens)
        addresses = scores + tokens * restored(batch.keys.capacity).to(gl.int64)
        buffer, spare = 0, _STAGES - 1
        dots = gl.zeros([_TILE, columns], gl.int32 if stored == gl.int8 else gl.float32, product)
        hopper.fence_async_shared()
        for first in range(first_tile, stop, _TILE):
            async_copy.wait_group(_STAGES - 2)
            barrier()
            tile, stored_scales = buffers[0].index(buffer), buffers[1].index(buffer)
            if converts:
                tile, scales = converted_keys(tile, stored_scales, fast)
                operand: gl.constexpr = gl.DotOperandLayout(0, product, 2 if widens else 4)
                tile = gl.convert_layout(tile, operand, assert_trivial=True)
                scales = gl.convert_layout(scales, gl.SliceLayout(1, _RESULTS), assert_trivial=True)
            else:
                scales = stored_scales.load(gl.SliceLayout(1, _RESULTS)).to(gl.float32)
            pending = hopper.warpgroup_mma(
                tile, queries.permute((1, 0)), dots, use_acc=False, is_async=True
            )
            ahead = first + (_STAGES - 1) * _TILE
            paged |= (
                _fetch(buffers, spare, batch.keys, given, page, first_key, ahead, stop)
                << _STAGES - 1
            )
            page = _find_page(batch.keys, request, ahead + _TILE, stop)
            done = hopper.warpgroup_mma_wait(0, deps=[pending])
            sums = groups.head_sums(given, form, done, factors, by_column, is_fp8)
            results = _into_lanes(sums, gl.zeros([_TILE, 4], gl.float32, _RESULTS), tokens)
            results *= scales[:, None]
            positions = first + lanes
            gl.store(
                addresses + positions,
                groups.as_stored(results, paged & 1 != 0, ranges is not None),
                (positions >= starts) & (positions < ends),
            )
            paged >>= 1
            buffer, spare = gl.where(buffer == _STAGES - 1, 0, buffer + 1), buffer
        async_copy.wait_group(0)


@gluon.jit
def _into_lanes(sums: Value, results: Value, tokens: Value) -> Value:
    """Every lane has each token's sums. It keeps those of its own token."""
    if sums.shape[1] == 1:
        own = gl.convert_layout(gl.sum(sums, 1), gl.SliceLayout(1, _RESULTS), assert_trivial=True)
        results = gl.where(tokens == 0, own[:, None], results)
    else:
        even, odd = gl.split(gl.reshape(sums, [_TILE, sums.shape[1] // 2, 2]))
        results = _into_lanes(even, results, gl.where(tokens % 2 == 0, tokens >> 1, -1))
        results = _into_lanes(odd, results, gl.where(tokens % 2 != 0, tokens >> 1, -1))
    return results
