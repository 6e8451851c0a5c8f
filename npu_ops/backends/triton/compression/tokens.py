"""Finds a program's tokens, among the new ones and in the state.

The rows are cut at each multiple of the ratio, and where a request starts. A program takes one such
*stretch*, in which at most one token finishes an entry. So no grid depends on the lengths.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from npu_ops.backends.triton.numbers import load_float
from npu_ops.backends.triton.rows import (
    REQUESTS_AT_ONCE,
    Batch,
    Side,
    find_keys,
    find_query,
    first_query,
    length_of,
)
from npu_ops.backends.triton.views import Value, View, at, restored


class Tokens(NamedTuple):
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


@triton.jit
def find_stretch(batch: Batch, RATIO: tl.constexpr) -> Value:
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
def find_entry(position: Value, size: Value, RATIO: tl.constexpr) -> Value:
    """Return the entry that holds a stretch's first token, and whether the stretch finishes it."""
    entry = tl.maximum(position, 0) // RATIO
    return entry, (size > 0) & ((entry + 1) * RATIO <= position + size)


@triton.jit
def load_new(
    tokens: Tokens, outer: Value, inner: Value, positions: Value, channels: Value, mask: Value
) -> Value:
    """Return the values and the biased logits, as the state keeps them."""
    bias = load_float(at(tokens.bias, positions % tokens.ratio.value, 0, 0, channels), mask)
    logits = load_float(at(tokens.logit, outer, inner, 0, channels), mask) + bias
    return load_float(at(tokens.value, outer, inner, 0, channels), mask), logits


@triton.jit
def find_state(tokens: Tokens, request: Value, positions: Value, mask: Value) -> Value:
    """Return the page and the offset of positions, and `mask` less those that are not kept."""
    page, offset, mask = find_keys(tokens.pages, request, 0, positions, mask & (positions >= 0))
    return page, offset, mask & (page > 0)
