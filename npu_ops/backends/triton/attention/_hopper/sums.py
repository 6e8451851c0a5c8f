"""The summing warps, which also store the output."""

import triton.experimental.gluon.language as gl
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from npu_ops.backends.triton._gluon import barrier, wait_for_previous_kernel
from npu_ops.backends.triton.attention._hopper.jobs import Jobs, afresh, query_of, tiles_of
from npu_ops.backends.triton.attention._hopper.pipeline import (
    FINISHED,
    FREE,
    HALF,
    RING,
    SCORING,
    TILE,
    WEIGHTED,
    WIDTH,
    Shared,
    buffer_of,
    channels,
    decays_of,
    in_each_warp,
    in_ring,
    signal,
)
from npu_ops.backends.triton.views import Value

_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 128, 16]))


def _traded(in_registers: tuple[int, int], in_lanes: tuple[int, int]) -> gl.constexpr:
    """_SUMS, with other bits of the channel in a thread's registers and in its lanes."""
    registers = [[0, 1], *([0, x] for x in in_registers), [8, 0], [0, 32], [0, 64]]
    lanes = [*([0, x] for x in in_lanes), [1, 0], [2, 0], [4, 0]]
    warps = [[16, 0], [32, 0], [0, 128]]
    return gl.constexpr(gl.DistributedLinearLayout(registers, lanes, warps, [], [64, 256]))


# Two shuffles give a thread 16 bytes of a row. Triton would do both at once in shared memory.
_IN_FOURS, _IN_EIGHTS = _traded((2, 16), (8, 4)), _traded((2, 4), (8, 16))


@gluon.jit
def _sum_values(shared: Shared, first_tile: Value, end: Value, QUANTISED: gl.constexpr) -> Value:
    """The last buffer is left for the caller to free."""
    barriers = shared.barriers
    low = gl.zeros([TILE, HALF], gl.float32, _SUMS)
    high = gl.zeros([TILE, HALF], gl.float32, _SUMS)
    for tile in range(first_tile, end):
        turn, phase = in_ring(tile, RING)
        weights, decays = shared.weights.index(turn), decays_of(shared, tile)
        first, second = buffer_of(shared, tile, 0)[0], buffer_of(shared, tile, 1)[0]
        mbarrier.wait(barriers.index(WEIGHTED + turn), phase)
        hopper.fence_async_shared()  # here, since the warps that wrote the weights have less time
        if gl.max((in_each_warp(decays) != 1).to(gl.int32)) != 0:
            decay = decays.load(gl.SliceLayout(1, _SUMS))[:, None]
            low, high = low * decay, high * decay
        # These products are kept for the next tile's softmax, when the tensor cores would be idle.
        # With quantised rows the loader is the slowest role, and needs the buffers sooner.
        if not QUANTISED:
            following, its_phase = in_ring(tile + 1, RING)
            mbarrier.wait(barriers.index(SCORING + following), its_phase, tile + 1 < end)
        low = hopper.warpgroup_mma(weights, shared.buffers.index(first), low, is_async=True)
        high = hopper.warpgroup_mma(weights, shared.buffers.index(second), high, is_async=True)
        low = hopper.warpgroup_mma_wait(1, deps=[low])
        signal(barriers.index(FREE + first))
        high = hopper.warpgroup_mma_wait(0, deps=[high])
        barrier()
        mbarrier.arrive(barriers.index(FREE + second), pred=tile + 1 < end)
    return low, high


@gluon.jit
def _store(out: Value, jobs: Jobs, job: Value, sums: Value, factors: Value) -> None:
    is_partial: gl.constexpr = out.dtype.element_ty == gl.float32
    layout: gl.constexpr = _SUMS if is_partial else _IN_EIGHTS
    query, first_head = query_of(jobs, job)
    heads = first_head + afresh(gl.arange(0, TILE, gl.SliceLayout(1, layout)))[:, None]
    rows = query.to(gl.int64) * jobs.heads + heads
    if is_partial:
        rows = rows * gl.num_programs(1) + gl.program_id(1)
    for half in gl.static_range(2):
        own = (sums[half] * factors[:, None]).to(out.dtype.element_ty)
        if not is_partial:
            own = gl.convert_layout(gl.convert_layout(own, _IN_FOURS), _IN_EIGHTS)
        gl.store(out + rows * WIDTH + channels(HALF, layout) + half * HALF, own, heads < jobs.heads)


@gluon.jit
def sum_values(shared: Shared, jobs: Jobs, out: Value, QUANTISED: gl.constexpr) -> None:
    wait_for_previous_kernel()
    tile, done = 0, 0
    for job in tl.range(gl.program_id(0), jobs.count, gl.num_programs(0), disable_licm=True):
        first, stop, _, _ = tiles_of(jobs, job)
        end = tile + (stop - first)
        sums = _sum_values(shared, tile, end, QUANTISED)
        turn, phase = in_ring(done, 2)  # the softmax warps may finish the next job too
        mbarrier.wait(shared.barriers.index(FINISHED + turn), phase)
        factors = shared.slots.index(in_ring(end - 1, RING)[0]).load(gl.SliceLayout(1, _SUMS))
        signal(shared.barriers.index(FREE + buffer_of(shared, end - 1, 1)[0]))
        _store(out, jobs, job, sums, factors.to(gl.float32, bitcast=True))
        tile, done = end, done + 1
