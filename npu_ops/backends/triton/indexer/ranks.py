"""How top-k reads a row: as *ranks*, which are int32 values in the order of the scores."""

from typing import NamedTuple

import triton
import triton.language as tl

from npu_ops.backends.triton.numbers import bits_of, from_bits, widened
from npu_ops.backends.triton.views import Value, View, at, restored

ABSENT_BITS = tl.constexpr(-1)  # the NaN that the indexer gives a key on no page
NO_RANK = tl.constexpr(-0x80000000)  # of what may not be selected
NAN_RANK = tl.constexpr(-0x7FFFFFFF)
INT32_MAX = tl.constexpr(0x7FFFFFFF)


class Rows(NamedTuple):
    scores: Value
    row_stride: int
    item_stride: int
    size: int
    lengths: View | None
    ranges: Value  # the indexer's, which also marks absent keys
    adjacent: tl.constexpr  # whether item_stride is 1


@triton.jit
def rank_of(scores: Value) -> Value:
    """0.0 and -0.0 have the same rank, and NaN has the lowest."""
    bits = bits_of(scores)
    return tl.where(scores == scores, tl.where(bits < 0, -(bits & INT32_MAX), bits), NAN_RANK)


@triton.jit
def score_of(ranks: Value) -> Value:
    return from_bits(tl.where(ranks < 0, -ranks | NO_RANK, ranks))


@triton.jit
def find_scores(rows: Rows, row: Value) -> Value:
    """Return the row's address, and the positions [start, end) that count."""
    start, end = tl.cast(0, tl.int32), restored(rows.size)
    if rows.ranges is not None:
        start, end = tl.load(rows.ranges + 2 * row), tl.load(rows.ranges + 2 * row + 1)
    elif rows.lengths is not None:
        end = tl.minimum(tl.maximum(tl.load(at(rows.lengths, row)), 0), end).to(tl.int32)
    return rows.scores + row.to(tl.int64) * restored(rows.row_stride), start, end


@triton.jit
def load_scores(rows: Rows, address: Value, positions: Value) -> Value:
    """There is no mask, since masked loads end up waiting for one another."""
    return tl.load(address + positions.to(tl.int64) * rows.item_stride)


@triton.jit
def ranks_of(rows: Rows, scores: Value, mask: Value) -> Value:
    scores = widened(scores)
    ranks = tl.where(mask, rank_of(scores), NO_RANK)
    if rows.ranges is not None:
        ranks = tl.where(bits_of(scores) == ABSENT_BITS, NO_RANK, ranks)
    return ranks
