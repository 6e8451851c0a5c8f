"""Top-k's keys, and their order: runs are sorted, and searching each gives a key's rank."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from npu_ops.backends.triton.dependent_launch import dependent_launch, wait_for_previous_kernel
from npu_ops.backends.triton.numbers import bits_of, from_bits
from npu_ops.backends.triton.views import Value, ceil_div, padded, restored, unspecialised

NO_KEY = tl.constexpr(-(1 << 63))
_RUN, _PLACED_AT_ONCE, _RUNS_AT_ONCE = 512, 128, 6
_NAN_RANK = tl.constexpr(-0x7FFFFFFF)
_LAST = tl.constexpr(0x7FFFFFFF)


@triton.jit
def key_of(scores: Value, positions: Value) -> Value:
    """The larger key is the better score, or else the earlier position. NaN is the worst score."""
    bits = bits_of(scores)
    rank = tl.where(scores == scores, tl.where(bits < 0, -(bits & _LAST), bits), _NAN_RANK)
    return rank.to(tl.int64) << 32 | (positions ^ _LAST).to(tl.uint32).to(tl.int64)


@triton.jit
def unkeyed(keys: Value) -> Value:
    """Return their scores and positions. NO_KEY has a score of NaN."""
    rank = tl.maximum((keys >> 32).to(tl.int32), _NAN_RANK)
    return from_bits(tl.where(rank < 0, -rank | ~_LAST, rank)), keys.to(tl.int32) ^ _LAST


@triton.jit
def paired(scores: Value, positions: Value) -> Value:
    """A candidate. Making its key waits until the others are dropped."""
    return bits_of(scores).to(tl.int64) << 32 | positions.to(tl.uint32).to(tl.int64)


@triton.jit
def _halves_swapped(keys: Value) -> Value:
    return keys << 32 | (keys >> 32).to(tl.uint32).to(tl.int64)


@triton.jit
def _exchanged(keys: Value, RUN: tl.constexpr, SPAN: tl.constexpr, GAP: tl.constexpr) -> Value:
    """One step of a bitonic sort whose spans fall and rise in turn."""
    pairs = tl.reshape(keys, [RUN // (2 * GAP), 2, GAP])
    others = tl.reshape(tl.sum(pairs, 1, keep_dims=True) - pairs, [RUN])
    lanes = tl.arange(0, RUN)
    wants_larger = ((lanes & GAP) == 0) == ((lanes & SPAN) == 0)
    return tl.where((others > keys) == wants_larger, others, keys)


@triton.jit
def _sort_runs(
    candidates: Value,
    counts: Value,
    most: Value,
    ROOM: tl.constexpr,
    LOG_RUN: tl.constexpr,
    PAIRED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    row, first = tl.program_id(0), tl.program_id(1) << LOG_RUN
    count = tl.minimum(tl.load(counts + row), restored(most))
    if first < count:
        places = first + tl.arange(0, 1 << LOG_RUN)
        addresses = candidates + row.to(tl.int64) * ROOM + places
        keys = tl.load(addresses, places < count)
        if PAIRED:
            keys = key_of(from_bits((keys >> 32).to(tl.int32)), keys.to(tl.int32))
        keys = tl.where(places < count, keys, NO_KEY)
        for level in tl.static_range(1, LOG_RUN + 1):
            for step in tl.static_range(level):
                keys = _exchanged(keys, 1 << LOG_RUN, 1 << level, 1 << (level - 1 - step))
        tl.store(addresses, keys)


@triton.jit
def _beaten_by(
    keys: Value, runs: Value, count: Value, LOG_RUN: tl.constexpr, RUNS: tl.constexpr
) -> Value:
    """Count the larger keys in some runs. The searches take turns, so that their loads overlap."""
    starts, ends = (), ()
    for i in tl.static_range(RUNS):
        starts += (runs + tl.where(i << LOG_RUN < count, i << LOG_RUN, 0),)
        ends += (tl.zeros(keys.shape, tl.uint32),)
    for step in tl.static_range(LOG_RUN + 1):  # the last step looks at one key more
        gap, probes, moved = max(1, (1 << LOG_RUN) >> step + 1), (), ()
        for i in tl.static_range(RUNS):
            probes += (tl.load(starts[i] + ends[i] + (gap - 1)),)
        for i in tl.static_range(RUNS):
            moved += (tl.where(probes[i] > keys, ends[i] + gap, ends[i]),)
        ends = moved
    beaten = tl.zeros(keys.shape, tl.int32)
    for i in tl.static_range(RUNS):
        beaten += tl.where(i << LOG_RUN < count, ends[i].to(tl.int32), 0)
    return beaten


@triton.jit
def _place(
    candidates: Value,
    counts: Value,
    most: Value,
    indices: Value,
    kept: Value,
    again: Value,
    K: tl.constexpr,
    ROOM: tl.constexpr,
    AGAIN_ROOM: tl.constexpr,
    LOG_RUN: tl.constexpr,
    SWAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
    RUNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Write the best K in order. With `again`, write them there, as keys that sort by position."""
    wait_for_previous_kernel(PDL)
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    count, places = tl.minimum(tl.load(counts + row), restored(most)), first + tl.arange(0, BLOCK)
    if again is None:
        tl.store(indices + row * K + places, -1, (places >= count) & (places < K))
        if kept is not None:
            tl.store(kept + row * K + places, -float("inf"), (places >= count) & (places < K))
    if first < count:
        candidates += row * ROOM
        keys = tl.load(candidates + places, places < count, NO_KEY)
        ranks = tl.zeros([BLOCK], tl.int32)
        for first_run in range(0, count, RUNS << LOG_RUN):
            ranks += _beaten_by(keys, candidates + first_run, count - first_run, LOG_RUN, RUNS)
        wanted = (places < count) & (ranks < K)
        if SWAPPED or again is not None:
            keys = _halves_swapped(keys)
        if again is not None:
            tl.store(again + row * AGAIN_ROOM + ranks, keys, wanted)
        else:
            scores, positions = unkeyed(keys)
            tl.store(indices + row * K + ranks, positions, wanted)
            if kept is not None:
                tl.store(kept + row * K + ranks, scores, wanted)


def write_best(
    candidates: Tensor, counts: Tensor, indices: Tensor, kept: Tensor | None, sorted: bool
) -> None:
    """`candidates` is [rows, a power of two], and is overwritten."""
    rows, k = indices.shape

    def order(keys: Tensor, most: int, again: Tensor | None, swapped: bool) -> None:
        room = keys.shape[1]
        run = min(_RUN, padded(2 * k, 16), room)
        log_run, shared = run.bit_length() - 1, (keys, counts, unspecialised(most))
        _sort_runs[rows, room // run](
            *shared, room, log_run, not swapped, **dependent_launch(keys.device), num_warps=8
        )
        _place[rows, ceil_div(room, _PLACED_AT_ONCE)](
            *shared,
            indices,
            kept,
            again,
            k,
            room,
            padded(k, 16),
            log_run,
            swapped,
            _PLACED_AT_ONCE,
            _RUNS_AT_ONCE,
            **dependent_launch(keys.device),
            num_warps=4,
        )

    again = None if sorted else indices.new_empty(rows, padded(k, 16), dtype=torch.int64)
    order(candidates, candidates.shape[1], again, False)
    if again is not None:
        order(again, k, None, True)
