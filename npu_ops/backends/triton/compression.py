"""The compressor, in two launches: the first pools and only reads, and the second writes.

The rows are cut at each multiple of the ratio, and where a request starts. A program takes one such
*stretch*, in which at most one token finishes an entry. So no grid depends on the lengths.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from npu_ops._core.constraints import Sizes, unsupported
from npu_ops.backends.interface import kernel
from npu_ops.backends.triton.dependent_launch import dependent_launch, wait_for_previous_kernel
from npu_ops.backends.triton.kv_cache.write_packed import PackedCache, packed_cache, write_row
from npu_ops.backends.triton.launch_cache import launch, scratch
from npu_ops.backends.triton.numbers import divided, hadamard, load_float
from npu_ops.backends.triton.rows import (
    REQUESTS_AT_ONCE,
    Batch,
    Side,
    batch_of,
    find_keys,
    find_query,
    first_query,
    length_of,
    side_of,
)
from npu_ops.backends.triton.runtime import gpu_of
from npu_ops.backends.triton.views import (
    Value,
    View,
    at,
    bulk_view,
    ceil_div,
    padded,
    restored,
    small_view,
)
from npu_ops.ops.compression.calls import COMPRESS_OPTIONS, CompressCall

_WIDEST, _PROGRAMS_A_MULTIPROCESSOR = 4096, 16
# A thread has four items of a tile. With more, Triton would move floats and halves between threads.
_WARPS, _TILE = 4, 512
_MEMBERS_A_THREAD, _MOST_TOKENS_AT_ONCE = 4, 32


class _Tokens(NamedTuple):
    """The new tokens, and the state that holds the earlier ones."""

    value: View
    logit: View
    bias: View
    state: View
    pages: Side
    ratio: tl.constexpr
    series: tl.constexpr
    width: tl.constexpr
    at_once: tl.constexpr  # a tile's tokens
    lanes: tl.constexpr  # and its channels
    depth: tl.constexpr  # the tiles that are loaded together


class _Norm(NamedTuple):
    """What turns a pooled row into an entry."""

    weight: View
    inv_freq: View
    width: tl.constexpr
    lanes: tl.constexpr
    log_lanes: tl.constexpr
    first_rotated: tl.constexpr
    hadamard: tl.constexpr


@triton.jit
def _find_stretch(batch: Batch, RATIO: tl.constexpr) -> Value:
    """Return its first row's outer and inner index, its request, that row's position, and its size.

    Each packed request has one more program, for its rows before the next multiple of the ratio.
    """
    lanes, rows = tl.arange(0, REQUESTS_AT_ONCE), restored(batch.queries.capacity)
    program, whole = tl.program_id(0), tl.cdiv(rows, RATIO)
    row, most = program // whole * rows + program % whole * RATIO, tl.cast(RATIO, tl.int32)
    if batch.queries.packed:  # noqa: SIM102 (this one is decided when compiling)
        if program >= whole:
            start = first_query(batch, program - whole, lanes)
            row = tl.where((start > 0) & (start < rows), start, 0).to(row.dtype)
            most = ((most - row % RATIO) % RATIO).to(tl.int32)
    outer, inner, request, left, _ = find_query(batch, row, lanes)
    position = length_of(batch.keys, request, request < restored(batch.requests)) - left
    size = tl.maximum(tl.minimum(tl.minimum(left, most), rows - inner), 0)
    return outer, inner, request, position, size


@triton.jit
def _find_entry(position: Value, size: Value, RATIO: tl.constexpr) -> Value:
    """Return the entry that holds a stretch's first token, and whether the stretch finishes it."""
    entry = tl.maximum(position, 0) // RATIO
    return entry, (size > 0) & ((entry + 1) * RATIO <= position + size)


@triton.jit
def _load_new(
    tokens: _Tokens, outer: Value, inner: Value, positions: Value, channels: Value, mask: Value
) -> Value:
    """Return the values and the biased logits, as the state keeps them."""
    bias = load_float(at(tokens.bias, positions % tokens.ratio.value, 0, 0, channels), mask)
    logits = load_float(at(tokens.logit, outer, inner, 0, channels), mask) + bias
    return load_float(at(tokens.value, outer, inner, 0, channels), mask), logits


@triton.jit
def _find_state(tokens: _Tokens, request: Value, positions: Value, mask: Value) -> Value:
    """Return the page and the offset of positions, and `mask` less those that are not kept."""
    page, offset, mask = find_keys(tokens.pages, request, 0, positions, mask & (positions >= 0))
    return page, offset, mask & (page > 0)


@triton.jit
def _load_members(
    tokens: _Tokens, stretch: Value, span: Value, members: Value, channels: Value
) -> Value:
    """Return their values and logits, from the new tokens or the state. `span` has the positions of
    the entry's first member and of the request's first new token."""
    outer, inner, request, position, _ = stretch
    positions, in_row = span[0] + members, channels < tokens.width
    real = (members < tokens.series * tokens.ratio) & (positions >= 0)
    own = members // tokens.ratio.value * tokens.width + channels
    is_new, rows = real & (positions >= span[1]), inner + (positions - position)
    values, logits = _load_new(tokens, outer, rows, positions, own, is_new & in_row)
    page, offset, kept = _find_state(tokens, request, positions, real & ~is_new)
    address = at(tokens.state, page, offset, 0, own)
    values = tl.where(is_new, values, tl.load(address, kept & in_row, 0.0))
    address = at(tokens.state, page, offset, 0, own + tokens.series * tokens.width)
    return values, tl.where(is_new, logits, tl.load(address, kept & in_row, -float("inf")))


@triton.jit
def _weight(logits: Value, peak: Value) -> Value:
    return tl.exp(logits - tl.where(peak == -float("inf"), 0.0, peak))


@triton.jit
def _pooled(tokens: _Tokens, stretch: Value, span: Value, channels: Value) -> Value:
    """Each row of the tile pools its own members, so threads meet only at the end."""
    peaks = tl.full([tokens.at_once, tokens.lanes], -float("inf"), tl.float32)
    totals, sums = tl.zeros_like(peaks), tl.zeros_like(peaks)
    for first in range(0, tokens.series * tokens.ratio, tokens.depth * tokens.at_once):
        earlier_peaks, loaded = peaks, ()
        for i in tl.static_range(tokens.depth):
            members = first + i * tokens.at_once + tl.arange(0, tokens.at_once)[:, None]
            loaded += (_load_members(tokens, stretch, span, members, channels),)
            peaks = tl.maximum(peaks, loaded[i][1])
        decays = _weight(earlier_peaks, peaks)
        totals, sums = totals * decays, sums * decays
        for i in tl.static_range(tokens.depth):
            weights = _weight(loaded[i][1], peaks)
            totals, sums = totals + weights, sums + weights * loaded[i][0]
    if tokens.at_once > 1:
        shares = _weight(peaks, tl.max(peaks, 0, keep_dims=True))
        totals, sums = (
            tl.sum(totals * shares, 0, keep_dims=True),
            tl.sum(sums * shares, 0, keep_dims=True),
        )
    return sums / totals


@triton.jit
def _pool(batch: Batch, tokens: _Tokens, pooled: View, PDL: tl.constexpr) -> None:
    wait_for_previous_kernel(PDL)
    stretch = _find_stretch(batch, tokens.ratio)
    _, _, request, position, size = stretch
    entry, finishes = _find_entry(position, size, tokens.ratio)
    if finishes:
        first_new = length_of(batch.keys, request, True) - length_of(batch.queries, request, True)
        span = (entry + 1 - tokens.series) * tokens.ratio, first_new
        step = tl.num_programs(1) * tokens.lanes
        for first in range(tl.program_id(1) * tokens.lanes, tokens.width, step):
            channels = first + tl.arange(0, tokens.lanes)[None, :]
            row = _pooled(tokens, stretch, span, channels)
            tl.store(at(pooled, tl.program_id(0), 0, 0, channels), row, channels < tokens.width)


@triton.jit
def _finish_entry(norm: _Norm, pooled: View, position: Value, eps: Value) -> None:
    """Apply the norm, rope and the Hadamard transform to this program's row, in place."""
    channels = tl.arange(0, norm.lanes)[None, :]
    in_row, place = channels < norm.width, channels - norm.first_rotated
    rotates, is_first = in_row & (place >= 0), place % 2 == 0
    partners = channels + tl.where(is_first, 1, -1)
    x = tl.load(at(pooled, tl.program_id(0), 0, 0, channels), in_row, 0.0)
    partner = tl.load(at(pooled, tl.program_id(0), 0, 0, partners), rotates, 0.0)
    spread = tl.sqrt_rn(divided(tl.sum(x * x), norm.width) + eps)
    x = divided(x, spread) * load_float(at(norm.weight, channels), in_row)
    partner = divided(partner, spread) * load_float(at(norm.weight, partners), rotates)
    angles = position.to(tl.float32) * load_float(at(norm.inv_freq, place // 2), rotates)
    sine = tl.sin(angles)
    x = tl.where(rotates, x * tl.cos(angles) + partner * tl.where(is_first, -sine, sine), x)
    if norm.hadamard:
        x = hadamard(x, norm.log_lanes.value)
    tl.debug_barrier()  # threads read each other's channels, both before and after
    tl.store(at(pooled, tl.program_id(0), 0, 0, channels), x, in_row)
    tl.debug_barrier()


@triton.jit
def _keep_tokens(
    tokens: _Tokens, stretch: Value, part: Value, parts: Value, LANES: tl.constexpr
) -> None:
    outer, inner, request, position, size = stretch
    columns: tl.constexpr = tokens.series * tokens.width
    for token in range(part, size, parts):
        page, offset, kept = _find_state(tokens, request, position + token, True)
        if kept:
            for first in range(0, columns, LANES):
                channels = first + tl.arange(0, LANES)
                mask = channels < columns
                values, logits = _load_new(
                    tokens, outer, inner + token, position + token, channels, mask
                )
                tl.store(at(tokens.state, page, offset, 0, channels), values, mask)
                tl.store(at(tokens.state, page, offset, 0, channels + columns), logits, mask)


@triton.jit
def _write(
    batch: Batch,
    tokens: _Tokens,
    pooled: View,
    norm: _Norm,
    cache: PackedCache,
    pages: Side,
    eps: Value,
    PDL: tl.constexpr,
) -> None:
    """A stretch's first program writes its entry, and the others keep its tokens in the state."""
    wait_for_previous_kernel(PDL)
    stretch = _find_stretch(batch, tokens.ratio)
    if tl.program_id(1) > 0:
        _keep_tokens(
            tokens,
            stretch,
            tl.program_id(1) - 1,
            tl.num_programs(1) - 1,
            tokens.series * norm.lanes,
        )
    else:
        _, _, request, position, size = stretch
        entry, finishes = _find_entry(position, size, tokens.ratio)
        finishes &= entry < restored(pages.capacity)
        page, offset, kept = find_keys(pages, request, 0, entry, finishes)
        if kept:
            _finish_entry(norm, pooled, entry * tokens.ratio, eps)
            write_row(cache, (page, offset, 0), pooled, (tl.program_id(0), 0, 0))


def _unsupported_reason(call: CompressCall) -> str | None:
    return unsupported("cache's channels", call.cache.width, Sizes(_WIDEST))


@kernel("compress", supports=COMPRESS_OPTIONS, unsupported_reason=_unsupported_reason)
def run(call: CompressCall) -> None:
    if call.has_no_work:
        return
    queries, width, device = call.batch.queries, call.cache.width, call.device
    stretches = queries.outer * ceil_div(queries.inner, call.ratio)
    stretches += call.batch.requests if queries.packed else 0
    batch, tokens = batch_of(call.batch), _tokens(call)
    pooled = bulk_view(scratch((stretches, 1, 1, width), torch.float32, device))
    # With few stretches, several programs share the channels of each, or its tokens.
    parts = ceil_div(_PROGRAMS_A_MULTIPROCESSOR * gpu_of(device).multiprocessors, stretches)
    grid, options = (
        (stretches, min(parts, ceil_div(width, tokens.lanes.value))),
        dependent_launch(device),
    )
    launch(_pool, grid, batch, tokens, pooled, num_warps=_WARPS, **options)

    lanes = padded(width)
    sizes = width, lanes, lanes.bit_length() - 1, width - 2 * len(call.inv_freq), call.hadamard
    norm = _Norm(small_view(call.norm_weight), small_view(call.inv_freq), *map(tl.constexpr, sizes))
    cache, _ = packed_cache(call.cache, call.power_of_two)
    given = batch, tokens, pooled, norm, cache, side_of(call.cache_pages), call.eps
    grid = stretches, 1 + min(parts, call.ratio, queries.inner)
    launch(_write, grid, *given, num_warps=max(1, lanes // 256), **options)


def _tokens(call: CompressCall) -> _Tokens:
    depth = min(call.series * call.ratio, _MEMBERS_A_THREAD)
    at_once = min(padded(ceil_div(call.series * call.ratio, depth)), _MOST_TOKENS_AT_ONCE)
    lanes = min(padded(call.cache.width), _TILE // at_once)
    sizes = call.ratio, call.series, call.cache.width, at_once, lanes, depth
    tensors = call.values, call.logits, call.position_bias[:, None], call.state
    value, logit, bias, state = (bulk_view(x[:, :, None]) for x in tensors)
    return _Tokens(value, logit, bias, state, side_of(call.state_pages), *map(tl.constexpr, sizes))
