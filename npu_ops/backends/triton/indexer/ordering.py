"""Sorts top-k's winners. Runs are sorted, and searching each run gives a winner's place."""

import triton
import triton.language as tl
from torch import Tensor

from npu_ops.backends.triton.dependent_launch import dependent_launch, wait_for_previous_kernel
from npu_ops.backends.triton.indexer.ranks import INT32_MAX, score_of
from npu_ops.backends.triton.launch_cache import launch
from npu_ops.backends.triton.runtime import gpu_of
from npu_ops.backends.triton.views import Value, ceil_div, padded

NO_KEY = tl.constexpr(-(1 << 63))
_SHORT_RUN, _LONG_RUN = 512, 2048
_PLACED_AT_ONCE, _RUNS_AT_ONCE = tl.constexpr(128), tl.constexpr(4)
_COUNTED_AT_ONCE = tl.constexpr(16)


@triton.jit
def key_of(ranks: Value, positions: Value) -> Value:
    """The larger sort key is the better score, or else the earlier position, so none tie."""
    return ranks.to(tl.int64) << 32 | (positions ^ INT32_MAX).to(tl.uint32).to(tl.int64)


@triton.jit
def _write(keys: Value, indices: Value, kept: Value, places: Value, mask: Value) -> None:
    tl.store(indices + places, tl.where(keys == NO_KEY, -1, keys.to(tl.int32) ^ INT32_MAX), mask)
    if kept is not None:
        scores = tl.where(keys == NO_KEY, -float("inf"), score_of((keys >> 32).to(tl.int32)))
        tl.store(kept + places, scores, mask)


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
    keys: Value,
    indices: Value,
    kept: Value,
    K: tl.constexpr,
    LOG_RUN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_previous_kernel(PDL)
    columns = (tl.program_id(1) << LOG_RUN) + tl.arange(0, 1 << LOG_RUN)
    places = tl.program_id(0).to(tl.int64) * K + columns
    run = tl.load(keys + places, columns < K, NO_KEY)
    for level in tl.static_range(1, LOG_RUN + 1):
        for step in tl.static_range(level):
            run = _exchanged(run, 1 << LOG_RUN, 1 << level, 1 << (level - 1 - step))
    if K <= 1 << LOG_RUN:
        _write(run, indices, kept, places, columns < K)
    else:
        tl.store(keys + places, run, columns < K)


@triton.jit
def _beaten_by(own: Value, runs: Value, count: Value, LOG_RUN: tl.constexpr) -> Value:
    """Count the larger keys in some runs. The searches take turns, so that their loads overlap."""
    ends = ()
    for i in tl.static_range(_RUNS_AT_ONCE):
        ends += (tl.full(own.shape, i << LOG_RUN, tl.int32),)
    for step in tl.static_range(LOG_RUN + 1):  # the last step looks at one key more
        gap, probes, moved = max(1, (1 << LOG_RUN) >> step + 1), (), ()
        for i in tl.static_range(_RUNS_AT_ONCE):
            probes += (tl.load(runs + ends[i] + (gap - 1), ends[i] + gap <= count, NO_KEY),)
        for i in tl.static_range(_RUNS_AT_ONCE):
            moved += (tl.where(probes[i] > own, ends[i] + gap, ends[i]),)
        ends = moved
    beaten = tl.zeros(own.shape, tl.int32)
    for i in tl.static_range(_RUNS_AT_ONCE):
        beaten += ends[i] - (i << LOG_RUN)
    return beaten


@triton.jit
def _place(
    keys: Value,
    indices: Value,
    kept: Value,
    K: tl.constexpr,
    LOG_RUN: tl.constexpr,
    SORTED_RUNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A key's place is the number of larger ones. Without sorted runs, one run is the whole row."""
    wait_for_previous_kernel(PDL)
    at_once: tl.constexpr = _PLACED_AT_ONCE if SORTED_RUNS else _COUNTED_AT_ONCE
    first = tl.program_id(0).to(tl.int64) * K
    columns = tl.program_id(1) * at_once + tl.arange(0, at_once)
    own = tl.load(keys + first + columns, columns < K, NO_KEY)
    if SORTED_RUNS:
        beaten = tl.zeros([at_once], tl.int32)
        for done in range(0, K, _RUNS_AT_ONCE << LOG_RUN):
            beaten += _beaten_by(own, keys + first + done, K - done, LOG_RUN)
    else:
        lanes = tl.arange(0, 1 << LOG_RUN)
        others = tl.load(keys + first + lanes, lanes < K, NO_KEY)
        beaten = tl.sum((others[None, :] > own[:, None]).to(tl.int32), 1)
    # Padding comes last in the row already.
    _write(own, indices, kept, first + tl.where(own == NO_KEY, columns, beaten), columns < K)


def write_sorted(keys: Tensor, indices: Tensor, kept: Tensor | None) -> None:
    """`keys` is [rows, k], and is overwritten."""
    (rows, k), options = keys.shape, dependent_launch(keys.device)
    given, multiprocessors = (keys, indices, kept, k), gpu_of(keys.device).multiprocessors
    # For a row or two, comparing every pair is quicker than the two launches of a sort.
    grid = rows, ceil_div(k, _COUNTED_AT_ONCE.value)
    if rows * grid[1] <= 2 * multiprocessors:
        return launch(_place, grid, *given, (k - 1).bit_length(), False, num_warps=8, **options)
    # Short runs spread a few rows over more of the GPU, at the cost of the merge.
    few_rows = 2 * rows <= multiprocessors
    run = min(_SHORT_RUN if few_rows else _LONG_RUN, padded(k, 16))
    arguments = *given, run.bit_length() - 1
    launch(_sort_runs, (rows, ceil_div(k, run)), *arguments, num_warps=8, **options)
    if k > run:
        launch(_place, (rows, ceil_div(k, _PLACED_AT_ONCE.value)), *arguments, True, **options)
