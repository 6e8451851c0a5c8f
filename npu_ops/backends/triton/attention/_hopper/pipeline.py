"""The shared memory through which the roles hand over tiles, and its barriers."""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from npu_ops.backends.triton._gluon import barrier
from npu_ops.backends.triton.attention.planning import HOPPER_TILE
from npu_ops.backends.triton.views import Value

TILE, RING = gl.constexpr(HOPPER_TILE), gl.constexpr(3)
WIDTH, HALF, GROUP, ROPE = map(gl.constexpr, (512, 256, 128, 64))  # channels
FLOATS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# The first of each kind of barrier. Floats are loaded by the buffer, and codes by the group.
LOADED, FREE, SCORING, WEIGHTED, FINISHED, QUERY_LOADED = map(gl.constexpr, (0, 8, 13, 16, 19, 21))


class Shared(NamedTuple):
    buffers: Value  # half tiles take them in turn
    weights: Value  # this and the next two are rings of tiles; MLA's rope comes here first
    slots: Value  # negative for a missing row; those of a job's last tile give way to its factors
    decays: Value
    barriers: Value


@gluon.jit
def allocate(dtype: gl.constexpr, QUANTISED: gl.constexpr) -> Shared:
    buffers = gl.allocate_shared_memory(dtype, [4 if QUANTISED else 5, TILE, HALF], SHARED)
    weights = gl.allocate_shared_memory(dtype, [RING, TILE, TILE], SHARED)
    slots = gl.allocate_shared_memory(gl.int32, [RING, TILE], VECTOR)
    # Four buffers hold only two tiles, and MLA's codes leave no room for a third.
    decays = gl.allocate_shared_memory(gl.float32, [2 if QUANTISED else RING, TILE], VECTOR)
    barriers = gl.allocate_shared_memory(gl.int64, [QUERY_LOADED + 1, 1], mbarrier.MBarrierLayout())
    # Each thread's copies arrive by themselves, and the stores of all threads together.
    loads: gl.constexpr = 1 if QUANTISED else 129
    for i in gl.static_range(QUERY_LOADED + 1):
        mbarrier.init(barriers.index(i), loads if i < FREE else 128 if i == QUERY_LOADED else 1)
    barrier()
    return Shared(buffers, weights, slots, decays, barriers)


@gluon.jit
def channels(COUNT: gl.constexpr, layout: gl.constexpr) -> Value:
    return gl.arange(0, COUNT, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def in_each_warp(vector: Value) -> Value:
    """So that a reduction needs no barrier."""
    return vector.load(gl.BlockedLayout([2], [32], [gl.num_warps()], [0]))


@gluon.jit
def signal(target: Value) -> None:
    """Once all warps of this role have come this far."""
    barrier()
    mbarrier.arrive(target)


@gluon.jit
def in_ring(turn: Value, SIZE: gl.constexpr) -> Value:
    """Return a turn's place in a ring, and the phase of that place's barriers."""
    turn = gl.cast(turn, gl.uint32)
    return (turn % SIZE).to(gl.int32), (turn // SIZE % 2).to(gl.int32)


@gluon.jit
def decays_of(shared: Shared, tile: Value) -> Value:
    return shared.decays.index(in_ring(tile, shared.decays.shape[0])[0])


@gluon.jit
def buffer_of(shared: Shared, tile: Value, half: gl.constexpr) -> Value:
    """As `in_ring`. A program counts its tiles through all its jobs."""
    return in_ring(2 * tile + half, shared.buffers.shape[0])
