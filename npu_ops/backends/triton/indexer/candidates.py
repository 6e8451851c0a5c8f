"""Lists, in rising order, the positions of a row whose scores pass a threshold from a sample."""

import triton
import triton.language as tl

from npu_ops.backends.triton.indexer.ranks import Rows, load_scores, ranks_of, score_of
from npu_ops.backends.triton.indexer.threshold import find_threshold
from npu_ops.backends.triton.numbers import bits_of, widened
from npu_ops.backends.triton.views import Value

SAMPLE = tl.constexpr(4096)
RUN = tl.constexpr(8)  # neighbouring scores: one 32-byte sector of float32
RUNS_A_THREAD = tl.constexpr(4)
_INSIDE = tl.constexpr(8)  # a run that lies within any long row
UNTESTED = tl.constexpr(16)  # more than the scores outside whole runs, which are always listed


@triton.jit
def samples_to_pass(k: Value, size: Value) -> Value:
    """For independent scores, fewer than k pass in about one row in a million."""
    expected = (k + UNTESTED).to(tl.float32) * SAMPLE / tl.maximum(size, 1).to(tl.float32)
    return (expected + 4.5 * tl.sqrt(expected) + 6).to(tl.int32)


@triton.jit
def _estimate(rows: Rows, span: Value, wanted: Value, THREADS: tl.constexpr) -> Value:
    """Return a threshold that about `wanted` samples reach."""
    address, start, end = span
    lanes = tl.arange(0, THREADS)[:, None] + tl.arange(0, SAMPLE // THREADS)[None, :] * THREADS
    runs, stride = lanes // RUN, (end - start) // (SAMPLE // RUN)
    jitter = ((runs * runs * 633) & 1023) * (stride - RUN + 1) >> 10  # against periodic scores
    positions = start + runs * stride + jitter + lanes % RUN
    sample = ((positions, ranks_of(rows, load_scores(rows, address, positions), True)),)
    return find_threshold(rows, sample, None, wanted, wanted + wanted // 12, start, end)


@triton.jit
def _run_offsets(chunk: Value, j: tl.constexpr, THREADS: tl.constexpr) -> Value:
    return (tl.arange(0, THREADS) + j * THREADS + chunk // RUN.value) * RUN


@triton.jit
def _load_chunk(
    rows: Rows, origin: Value, start: Value, end: Value, chunk: Value, THREADS: tl.constexpr
) -> Value:
    """Return each thread's runs, in pieces of 16 bytes."""
    at_once: tl.constexpr = 128 // rows.scores.dtype.element_ty.primitive_bitwidth
    pieces = ()
    for j in tl.static_range(RUNS_A_THREAD):
        offsets = _run_offsets(chunk, j, THREADS)
        whole = (offsets >= start) & (end - offsets >= RUN)
        offsets = tl.where(whole, offsets // RUN, _INSIDE) * RUN
        for first in tl.static_range(0, RUN, at_once):
            items = offsets[:, None] + first + tl.arange(0, at_once)[None, :]
            pieces += (load_scores(rows, origin, items),)
    return pieces


@triton.jit
def _passing(pieces: Value, threshold: Value, start: Value, end: Value, chunk: Value) -> Value:
    """Return one bit for each score of a thread's runs."""
    threads: tl.constexpr = pieces[0].shape[0]
    at_once: tl.constexpr = pieces[0].shape[1]
    rank, last_tie = threshold
    bits = tl.zeros([threads], tl.int32)
    for j in tl.static_range(RUNS_A_THREAD):
        offsets, own = _run_offsets(chunk, j, threads), tl.zeros([threads], tl.int32)
        floors = tl.where(offsets <= last_tie, score_of(rank), score_of(rank + 1))[:, None]
        for first in tl.static_range(0, RUN, at_once):
            passes = widened(pieces[(j * RUN + first) // at_once]) >= floors
            own += tl.sum(tl.where(passes, 1 << first + tl.arange(0, at_once)[None, :], 0), 1)
        inside = (1 << tl.minimum(tl.maximum(end - offsets, 0), RUN)) - 1
        inside &= -1 << tl.minimum(tl.maximum(start - offsets, 0), RUN)
        bits |= tl.where(inside == 0xFF, own, inside) << RUN * j
    return bits


@triton.jit
def _append(candidates: Value, found: Value, room: Value, bits: Value, first: Value) -> Value:
    """List the positions of set bits. Byte j of a thread's bits is its run in the chunk's part j.

    Each 16-bit field of an int64 counts for one part, so a single scan serves all four.
    """
    threads: tl.constexpr = bits.shape[0]
    ones = bits - (bits >> 1 & 0x55555555)
    ones = (ones & 0x33333333) + (ones >> 2 & 0x33333333)
    ones = (ones + (ones >> 4)) & 0x0F0F0F0F
    counts = (ones.to(tl.int64) | ones.to(tl.int64) << 16) & 0x0000FFFF0000FFFF
    counts = (counts | counts << 8) & 0x00FF00FF00FF00FF
    totals = tl.sum(counts)
    # Where each run's entries go, less the entries of the same thread's earlier runs.
    places = tl.cumsum(counts, 0) - counts + (totals - counts) * 0x0001000100010000
    for entry in range(tl.max(ones * 0x01010101 >> 24)):
        lowest = bits & -bits
        bit = (bits_of(lowest.to(tl.float32)) >> 23 & 0xFF) - 127 & 31
        place = found + entry + ((places >> (bit >> 3) * 16).to(tl.int32) & 0xFFFF)
        position = first + ((bit >> 3) * threads + tl.arange(0, threads)) * RUN + (bit & 7)
        tl.store(candidates + place, position, (bits != 0) & (place < room))
        bits ^= lowest
    return found + (totals * 0x0001000100010001 >> 48).to(tl.int32)


@triton.jit
def collect(
    rows: Rows,
    span: Value,
    wanted: Value,
    candidates: Value,
    room: Value,
    part: Value,
    parts: Value,
    THREADS: tl.constexpr,
) -> Value:
    """List one part of a row. Return the number that pass, even if `room` is too small for them.

    Every part draws the same sample, and so uses the same threshold.
    """
    address, start, end = span
    first, origin = start, address + start.to(tl.int64) * rows.item_stride
    if rows.adjacent:  # runs start on whole sectors, so that each takes wide loads
        item_bytes: tl.constexpr = address.dtype.element_ty.primitive_bitwidth // 8
        skew = origin.to(tl.int64) % 128
        first -= skew.to(tl.int32) // item_bytes
        origin = tl.multiple_of((origin.to(tl.int64) - skew).to(address.dtype), 16)
    step: tl.constexpr = THREADS * RUNS_A_THREAD * RUN
    share, found = tl.cdiv(tl.cdiv(end - first, THREADS * RUN), parts) * (THREADS * RUN), 0
    stop = tl.minimum(end - first, (part + 1) * share)
    rank, last_tie = _estimate(rows, span, wanted, THREADS)
    pieces = _load_chunk(rows, origin, start - first, stop, part * share, THREADS)
    for chunk in range(part * share, stop, step):
        bits = _passing(pieces, (rank, last_tie - first), start - first, stop, chunk)
        # The next chunk arrives while this one is listed.
        pieces = _load_chunk(rows, origin, start - first, stop, chunk + step, THREADS)
        found = _append(candidates, found, room, bits, first + chunk)
    return found
