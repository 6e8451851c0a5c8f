"""The first launch, which pools each finished entry into scratch memory."""

import triton
import triton.language as tl

from npu_ops.backends.triton.compression.tokens import (
    Tokens,
    find_entry,
    find_state,
    find_stretch,
    load_new,
)
from npu_ops.backends.triton.dependent_launch import wait_for_previous_kernel
from npu_ops.backends.triton.rows import Batch, length_of
from npu_ops.backends.triton.views import Value, View, at


@triton.jit
def _load_members(
    tokens: Tokens,
    stretch: Value,
    span: Value,
    members: Value,
    channels: Value,
    ALL_NEW: tl.constexpr,
) -> Value:
    """Return their values and logits, from the new tokens or the state. `span` has the positions of
    the entry's first member and of the request's first new token."""
    outer, inner, request, position, _ = stretch
    positions, in_row = span[0] + members, channels < tokens.width
    real = members < tokens.series * tokens.ratio
    is_new = real if ALL_NEW else real & (positions >= span[1])
    own = members // tokens.ratio.value * tokens.width + channels
    rows = inner + (span[0] - position).to(tl.int32) + members
    values, logits = load_new(tokens, outer, rows, members, own, is_new & in_row)
    earlier_logits = -float("inf")
    if not ALL_NEW:
        page, offset, kept = find_state(tokens, request, positions, real & ~is_new)
        address = at(tokens.state, page, offset, 0, own)
        values = tl.where(is_new, values, tl.load(address, kept & in_row, 0.0))
        address = at(tokens.state, page, offset, 0, own + tokens.series * tokens.width)
        earlier_logits = tl.load(address, kept & in_row, -float("inf"))
    return values, tl.where(is_new, logits, earlier_logits)


@triton.jit
def _weight(logits: Value, peak: Value) -> Value:
    return tl.exp(logits - tl.where(peak == -float("inf"), 0.0, peak))


@triton.jit
def _pooled(
    tokens: Tokens, stretch: Value, span: Value, channels: Value, ALL_NEW: tl.constexpr
) -> Value:
    """Each row of the tile pools its own members, so threads meet only at the end."""
    peaks = tl.full([tokens.at_once, tokens.lanes], -float("inf"), tl.float32)
    totals, sums = tl.zeros_like(peaks), tl.zeros_like(peaks)
    for first in range(0, tokens.series * tokens.ratio, tokens.depth * tokens.at_once):
        earlier_peaks, loaded = peaks, ()
        for i in tl.static_range(tokens.depth):
            members = first + i * tokens.at_once + tl.arange(0, tokens.at_once)[:, None]
            loaded += (_load_members(tokens, stretch, span, members, channels, ALL_NEW),)
            peaks = tl.maximum(peaks, loaded[i][1])
        decays = _weight(earlier_peaks, peaks)
        totals, sums = totals * decays, sums * decays
        for i in tl.static_range(tokens.depth):
            weights = _weight(loaded[i][1], peaks)
            totals, sums = totals + weights, sums + weights * loaded[i][0]
    if tokens.at_once > 1:
        shares = _weight(peaks, tl.max(peaks, 0, keep_dims=True))
        totals = tl.sum(totals * shares, 0, keep_dims=True)
        sums = tl.sum(sums * shares, 0, keep_dims=True)
    return sums / totals


@triton.jit
def pool(batch: Batch, tokens: Tokens, pooled: View, PDL: tl.constexpr) -> None:
    wait_for_previous_kernel(PDL)
    stretch = find_stretch(batch, tokens.ratio)
    _, _, request, position, size = stretch
    entry, finishes = find_entry(position, size, tokens.ratio)
    if finishes:
        first_new = length_of(batch.keys, request, True) - length_of(batch.queries, request, True)
        span = (entry + 1 - tokens.series) * tokens.ratio, tl.maximum(first_new, 0)
        step = tl.num_programs(1) * tokens.lanes
        for first in range(tl.program_id(1) * tokens.lanes, tokens.width, step):
            channels = first + tl.arange(0, tokens.lanes)[None, :]
            if span[0] >= span[1]:  # as in most of a prefill
                row = _pooled(tokens, stretch, span, channels, True)
            else:
                row = _pooled(tokens, stretch, span, channels, False)
            tl.store(at(pooled, tl.program_id(0), 0, 0, channels), row, channels < tokens.width)
