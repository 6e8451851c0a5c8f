"""Finds the rank that a given number of a row's entries reach, by a search on their counts.

A *block* is a tuple of (positions, ranks) pieces of shape [threads, runs], held in registers. The
pieces interleave, so that a thread has runs of neighbouring entries.
"""

import triton
import triton.language as tl

from npu_ops.backends.triton.indexer.ranks import (
    INT32_MAX,
    Rows,
    load_scores,
    rank_of,
    ranks_of,
    score_of,
)
from npu_ops.backends.triton.views import Value

RUN = tl.constexpr(4)
_STEPS_TO_TIGHTEN, _STEPS_TO_INTERPOLATE = tl.constexpr(10), tl.constexpr(12)


@triton.jit
def load_block(
    rows: Rows, source: Value, first: Value, RUNS: tl.constexpr, THREADS: tl.constexpr
) -> Value:
    """Return a block of the candidates, or else of the row itself."""
    address, start, count, listing = source
    runs = tl.arange(0, THREADS)[:, None] + tl.arange(0, RUNS)[None, :] * THREADS
    entries, positions, scores, block = first + runs * RUN, (), (), ()
    for i in tl.static_range(RUN):
        own = start + entries + i
        if len(listing) > 0:  # a list is a whole number of runs long
            candidates, listed = listing
            own = tl.where(
                listed > 0,
                tl.load(
                    candidates + tl.where(entries < listed, runs + first // RUN.value, 0) * RUN + i
                ),
                own,
            )
        positions += (tl.where(entries + i < count, own, 0),)
    for i in tl.static_range(RUN):
        scores += (load_scores(rows, address, positions[i]),)
    tl.debug_barrier()  # keeps the loads together
    for i in tl.static_range(RUN):
        block += ((positions[i], ranks_of(rows, scores[i], entries + i < count)),)
    return block


@triton.jit
def reaches(piece: Value, rank: Value, last_tie: Value) -> Value:
    """An entry of exactly `rank` counts only up to the position `last_tie`, if there is one."""
    positions, ranks = piece
    if last_tie is None:
        result = ranks >= rank
    else:
        result = (ranks > rank) | ((ranks == rank) & (positions <= last_tie))
    return result


@triton.jit
def _count_in(block: Value, rank: Value, last_tie: Value) -> Value:
    hits = tl.zeros(block[0][0].shape, tl.float32)  # the integer units are busy comparing
    for i in tl.static_range(len(block)):
        hits = tl.where(reaches(block[i], rank, last_tie), hits + 1, hits)
    return tl.sum(hits, 1).to(tl.int32)


@triton.jit
def _count(rows: Rows, block: Value, source: Value, rank: Value, last_tie: Value) -> Value:
    """The entries of `source` that the block has no room for are read again each time."""
    hits = _count_in(block, rank, last_tie)
    if source is not None:
        threads: tl.constexpr = hits.shape[0]
        for first in range(RUN * threads * block[0][0].shape[1], source[2], RUN * threads):
            hits += _count_in(load_block(rows, source, first, 1, threads), rank, last_tie)
    return tl.sum(hits)


@triton.jit
def _extremes_in(block: Value, low: Value, high: Value) -> Value:
    least = tl.full(block[0][0].shape, INT32_MAX, tl.int32)
    most = -least
    for i in tl.static_range(len(block)):
        ranks = block[i][1]
        least = tl.minimum(least, tl.where(ranks >= low, ranks, INT32_MAX))
        most = tl.maximum(most, tl.where(ranks <= high, ranks, -INT32_MAX))
    return tl.min(least, 1), tl.max(most, 1)


@triton.jit
def _tightened(rows: Rows, block: Value, source: Value, low: Value, high: Value) -> Value:
    """Return the least and the greatest rank that occur in [low, high]."""
    least, most = _extremes_in(block, low, high)
    if source is not None:
        threads: tl.constexpr = least.shape[0]
        for first in range(RUN * threads * block[0][0].shape[1], source[2], RUN * threads):
            lower, higher = _extremes_in(load_block(rows, source, first, 1, threads), low, high)
            least, most = tl.minimum(least, lower), tl.maximum(most, higher)
    return tl.min(least), tl.max(most)


@triton.jit
def _next_probe(low: Value, high: Value, counts: Value, step: Value) -> Value:
    """Return a rank in (low, high]. Interpolating on the counts' roots takes about six steps for
    smooth scores. Later on every other step halves the range, which bounds the worst case."""
    at_low, wanted, at_high = tl.sqrt(counts[0] + 0.0), tl.sqrt(counts[1]), tl.sqrt(counts[2] + 0.0)
    share = (at_low - wanted) / (at_low - at_high)
    guess = rank_of(score_of(low) * (1 - share) + score_of(high) * share)
    usable = ((step < _STEPS_TO_INTERPOLATE) | (step % 2 == 0)) & (guess > low) & (guess <= high)
    return tl.where(usable, guess, (low >> 1) + (high >> 1) + ((low | high) & 1))


@triton.jit
def find_threshold(
    rows: Rows, block: Value, source: Value, least: Value, most: Value, start: Value, end: Value
) -> Value:
    """Return a rank and a last tie that between `least` and `most` entries reach, or all if there
    are fewer. The entries' positions are in [start, end)."""
    low, high = tl.cast(-INT32_MAX, tl.int32), tl.cast(INT32_MAX, tl.int32)
    reach, above, step = _count(rows, block, source, low, None), tl.cast(0, tl.int32), 0
    while (low < high) & (reach > most):
        if step % _STEPS_TO_TIGHTEN.value == 0:
            low, high = _tightened(rows, block, source, low, high)
        probe = _next_probe(low, high, (reach, 0.5 * (least + most), above), step)
        count = _count(rows, block, source, probe, None)
        enough, step = count >= least, step + 1
        low, high = tl.where(enough, probe, low), tl.where(enough, high, probe - 1)
        reach, above = tl.where(enough, count, reach), tl.where(enough, above, count)
    while (start < end) & (reach > most):  # of equal scores, the earliest are taken
        middle = start + (end - start) // 2
        count = _count(rows, block, source, low, middle)
        enough = count >= least
        start, end = tl.where(enough, start, middle + 1), tl.where(enough, middle, end)
        reach = tl.where(enough, count, reach)
    return low, end
