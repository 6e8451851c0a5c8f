"""The second launch, which finishes and stores the entries, and keeps the new tokens."""

from typing import NamedTuple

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
from npu_ops.backends.triton.kv_cache.write_packed import PackedCache, write_row
from npu_ops.backends.triton.numbers import divided, hadamard, load_float
from npu_ops.backends.triton.rows import Batch, Side, find_keys
from npu_ops.backends.triton.views import Value, View, at, restored


class Norm(NamedTuple):
    """What turns a pooled row into an entry."""

    weight: View
    inv_freq: View
    width: tl.constexpr
    lanes: tl.constexpr
    log_lanes: tl.constexpr
    first_rotated: tl.constexpr
    hadamard: tl.constexpr


@triton.jit
def _finish_entry(norm: Norm, pooled: View, position: Value, eps: Value) -> None:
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
    tokens: Tokens, stretch: Value, part: Value, parts: Value, LANES: tl.constexpr
) -> None:
    outer, inner, request, position, size = stretch
    columns: tl.constexpr = tokens.series * tokens.width
    for token in range(part, size, parts):
        page, offset, kept = find_state(tokens, request, position + token, True)
        if kept:
            for first in range(0, columns, LANES):
                channels = first + tl.arange(0, LANES)
                mask = channels < columns
                values, logits = load_new(
                    tokens, outer, inner + token, position + token, channels, mask
                )
                tl.store(at(tokens.state, page, offset, 0, channels), values, mask)
                tl.store(at(tokens.state, page, offset, 0, channels + columns), logits, mask)


@triton.jit
def write(
    batch: Batch,
    tokens: Tokens,
    pooled: View,
    norm: Norm,
    cache: PackedCache,
    pages: Side,
    eps: Value,
    PDL: tl.constexpr,
) -> None:
    """A stretch's first program writes its entry, and the others keep its tokens in the state."""
    stretch = find_stretch(batch, tokens.ratio)
    _, _, request, position, size = stretch
    entry, finishes = find_entry(position, size, tokens.ratio)
    finishes &= entry < restored(pages.capacity)
    page, offset, kept = find_keys(pages, request, 0, entry, finishes)
    wait_for_previous_kernel(PDL)  # the pooling, which writes neither lengths nor tables
    if tl.program_id(1) > 0:
        part, parts = tl.program_id(1) - 1, tl.num_programs(1) - 1
        _keep_tokens(tokens, stretch, part, parts, tokens.series * norm.lanes)
    elif kept:
        _finish_entry(norm, pooled, entry * tokens.ratio, eps)
        write_row(cache, (page, offset, 0), pooled, (tl.program_id(0), 0, 0))
