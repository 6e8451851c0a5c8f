"""The softmax warps, which also fetch the query and store each head's statistics."""

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from npu_ops.backends.triton._gluon import barrier, start_copy, wait_for_previous_kernel
from npu_ops.backends.triton.attention._hopper.jobs import Jobs, afresh, query_of, tiles_of
from npu_ops.backends.triton.attention._hopper.pipeline import (
    FINISHED,
    FLOATS,
    GROUP,
    HALF,
    LOADED,
    QUERY_LOADED,
    RING,
    SCORING,
    TILE,
    WEIGHTED,
    Shared,
    buffer_of,
    channels,
    decays_of,
    in_each_warp,
    in_ring,
    signal,
)
from npu_ops.backends.triton.attention.flash import LEAST_PEAK, LOG2_OF_E
from npu_ops.backends.triton.views import Value

_HEADROOM = gl.constexpr(15.0)  # a weight may reach 2 ** this, which float16 holds
_LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_BY_HEAD = gl.constexpr(gl.SliceLayout(1, _LOGITS))
_SHARE = gl.constexpr(
    "{ .reg .pred p; .reg .f32 x; mov.f32 $0, $1; setp.gt.f32 p, $1, $2;"
    "vote.sync.any.pred p, p, -1; @!p bra.uni DONE;"
    "shfl.sync.bfly.b32 x, $0, 1, 31, -1; max.f32 $0, $0, x;"
    "shfl.sync.bfly.b32 x, $0, 2, 31, -1; max.f32 $0, $0, x; DONE: }"
)


@gluon.jit
def _fetch_query(
    target: Value, part: Value, tokens: Value, jobs: Jobs, job: Value, FIRST: gl.constexpr
) -> None:
    """`tokens` has the launch's first query and, unless all are evenly spaced, a request's."""
    base, strides = part
    query, first_head = query_of(jobs, afresh(job))
    heads = first_head + afresh(gl.arange(0, TILE, gl.SliceLayout(1, FLOATS)))[:, None]
    if len(tokens) == 1:
        base += (tokens[0] + query).to(gl.int64) * strides[1]
    else:
        row, count = (tokens[0] + query).to(gl.uint32), afresh(tokens[1]).to(gl.uint32)
        base += (row // count).to(gl.int64) * strides[0] + (row % count).to(gl.int64) * strides[1]
    rows = base + heads.to(gl.int64) * strides[2]
    real = heads < gl.where(job < jobs.count, jobs.heads, 0)
    start_copy(target, rows + FIRST + channels(target.shape[1], FLOATS), real)


@gluon.jit
def _take_query(
    shared: Shared, resident: Value, query: Value, tokens: Value, jobs: Jobs, job: Value
) -> Value:
    """Move its first half to registers, and start to fetch the rest. Return its parts."""
    async_copy.commit_group()
    async_copy.wait_group(0)
    barrier()
    half, groups = resident[0].index(0), ()
    for first in gl.static_range(0, HALF, GROUP):
        groups += (half.slice(first, GROUP, 1).load(gl.DotOperandLayout(0, _LOGITS, 2)),)
    barrier()
    _fetch_query(half, query[0], tokens, jobs, job, HALF)
    if len(query) > 1:
        _fetch_query(resident[1].index(0), query[1], tokens, jobs, job, 0)
    async_copy.mbarrier_arrive(shared.barriers.index(QUERY_LOADED), increment_count=False)
    return groups + resident


@gluon.jit
def _start_logits(
    shared: Shared, queries: Value, done: Value, tile: Value, QUANTISED: gl.constexpr
) -> Value:
    """Also return whether a row of the tile is missing."""
    # The compiler cannot tell that this is 0. Otherwise it would keep 32 addresses in registers.
    only = tile >> 31
    half, logits = queries[2].index(only), gl.zeros([TILE, TILE], gl.float32, _LOGITS)
    groups = queries[0], queries[1], half.slice(0, GROUP, 1), half.slice(GROUP, GROUP, 1)
    for group in gl.static_range(4):
        buffer, phase = buffer_of(shared, tile, group // 2)
        if group == 2:
            mbarrier.wait(shared.barriers.index(QUERY_LOADED), done & 1)
        if QUANTISED:
            mbarrier.wait(shared.barriers.index(LOADED + 2 * buffer + group % 2), phase)
            hopper.fence_async_shared()
        elif group % 2 == 0:
            mbarrier.wait(shared.barriers.index(LOADED + buffer), phase)
        if group == 0:  # later it would wait for the products, which keep shared memory busy
            slots = in_each_warp(shared.slots.index(in_ring(tile, RING)[0]))
        keys = shared.buffers.index(buffer).slice(group % 2 * GROUP, GROUP, 1).permute((1, 0))
        logits = hopper.warpgroup_mma(groups[group], keys, logits, use_acc=group > 0, is_async=True)
    if len(queries) > 3:
        rope = shared.weights.index(in_ring(tile, RING)[0]).permute((1, 0))
        logits = hopper.warpgroup_mma(queries[3].index(only), rope, logits, is_async=True)
    if not QUANTISED:
        mbarrier.arrive(shared.barriers.index(SCORING + in_ring(tile, RING)[0]))
    return logits, gl.min(slots) < 0


@gluon.jit
def _sums_in_threads(weights: Value) -> Value:
    """[heads, 4], for the four lanes that hold a head's weights."""
    return gl.sum(gl.sum(gl.reshape(weights, [TILE, 8, 4, 2]), 3), 1)


@gluon.jit
def _own(own: Value, other: Value) -> Value:
    return own


@gluon.jit
def _peaks_in_threads(logits: Value) -> Value:
    """Triton takes the result for [heads], but the four lanes of a head each have their own."""
    peaks = gl.reduce(gl.max(gl.max(gl.reshape(logits, [TILE, 8, 4, 2]), 3), 1), 1, _own)
    return gl.convert_layout(peaks, _BY_HEAD, assert_trivial=True)


@gluon.jit
def _shared_above(peaks: Value, limits: Value) -> Value:
    """If any is above its limit, give a head's lanes their largest. Shuffles are slow beside the
    products, which keep shared memory busy."""
    return gl.inline_asm_elementwise(_SHARE, "=&f,f,f", [peaks, limits], gl.float32, False, 1)


@gluon.jit
def _weigh(
    shared: Shared,
    queries: Value,
    done: Value,
    tiles: Value,
    scale: Value,
    QUANTISED: gl.constexpr,
) -> Value:
    """Weights are relative to a base, which follows the peak only when that has risen far. So the
    sums seldom need rescaling. Return the peak, and the total and the base relative to it."""
    peak = gl.full([TILE], -float("inf"), gl.float32, _BY_HEAD)
    base, totals = peak, _sums_in_threads(gl.zeros([TILE, TILE], gl.float32, _LOGITS))
    by_head: gl.constexpr = gl.SliceLayout(1, totals.type.layout)
    for count in range(tiles[0], tiles[1]):
        tile = afresh(count)
        turn = in_ring(tile, RING)[0]
        pending, has_gaps = _start_logits(shared, queries, done, tile, QUANTISED)
        logits = hopper.warpgroup_mma_wait(0, deps=[pending]) * scale
        if has_gaps:
            rows = shared.slots.index(turn).load(gl.SliceLayout(0, _LOGITS))
            logits = gl.where(rows[None, :] >= 0, logits, -float("inf"))
        peak = _shared_above(gl.maximum(peak, _peaks_in_threads(logits)), base + _HEADROOM)
        earlier_base, base = base, gl.where(peak > base + _HEADROOM, peak, base)
        finite_base = gl.where(base == -float("inf"), 0.0, base)
        decay, weights = gl.exp2(earlier_base - finite_base), gl.exp2(logits - finite_base[:, None])
        decays_of(shared, tile).store(decay)
        if len(queries) > 3:
            barrier()  # no warp reads the rope any more
        shared.weights.index(turn).store(weights.to(shared.weights.dtype))
        signal(shared.barriers.index(WEIGHTED + turn))
        totals *= gl.convert_layout(decay, by_head, assert_trivial=True)[:, None]
        totals += _sums_in_threads(weights)
    peak = _shared_above(peak, -float("inf"))
    decay = gl.where(base == peak, 1.0, gl.exp2(base - peak))
    total = gl.convert_layout(gl.sum(totals, 1), _BY_HEAD, assert_trivial=True) * decay
    return peak, total, decay


@gluon.jit
def _finish(
    results: Value, jobs: Jobs, job: Value, peak: Value, total: Value, decay: Value
) -> Value:
    """Store the statistics, or what `flash.merge` takes. Return the factors of the heads' sums."""
    lse, max_logits, sinks, partial_weights = results
    query, first_head = query_of(jobs, afresh(job))
    heads = first_head + afresh(gl.arange(0, TILE, _BY_HEAD))
    real, place = heads < jobs.heads, query.to(gl.int64) * jobs.heads + heads
    if partial_weights is not None:
        place = place * gl.num_programs(1) + gl.program_id(1)
        gl.store(partial_weights + 2 * place, peak, real)
        gl.store(partial_weights + 2 * place + 1, total, real)
        factors = decay
    else:
        empty, no_share = total == 0, gl.where(peak == -float("inf"), 0.0, float("nan"))
        if lse is not None:
            gl.store(lse + place, (peak + gl.log2(total)) / LOG2_OF_E, real)
        if max_logits is not None:
            gl.store(max_logits + place, gl.where(empty, -float("inf"), peak / LOG2_OF_E), real)
        if sinks is not None:
            total += gl.exp2(gl.load(sinks + heads, real).to(gl.float32) * LOG2_OF_E - peak)
        factors = gl.where(empty, no_share, decay / total)
    return factors


@gluon.jit
def softmax(
    shared: Shared,
    resident: Value,
    query: Value,
    tokens: Value,
    jobs: Jobs,
    results: Value,
    scale: Value,
    QUANTISED: gl.constexpr,
) -> None:
    """The previous kernel only lists the rows, so the first query is fetched before it ends."""
    _fetch_query(resident[0].index(0), query[0], tokens, jobs, gl.program_id(0), 0)
    tile, done = 0, 0
    wait_for_previous_kernel()
    for job in tl.range(gl.program_id(0), jobs.count, gl.num_programs(0), disable_licm=True):
        first, stop, _, in_both = tiles_of(jobs, job)
        queries = _take_query(shared, resident, query, tokens, jobs, job)
        end = tile + (stop - first)
        peak, total, decay = _weigh(shared, queries, done, (tile, end), scale, QUANTISED)
        _fetch_query(resident[0].index(0), query[0], tokens, jobs, job + gl.num_programs(0), 0)
        if in_both > 0:  # the last tile in use has a row
            peak = gl.maximum(peak, LEAST_PEAK)
        factors = _finish(results, jobs, job, peak, total, decay)
        shared.slots.index(in_ring(end - 1, RING)[0]).store(factors.to(gl.int32, bitcast=True))
        signal(shared.barriers.index(FINISHED + (done & 1)))
        tile, done = end, done + 1
    async_copy.commit_group()
    async_copy.wait_group(0)
