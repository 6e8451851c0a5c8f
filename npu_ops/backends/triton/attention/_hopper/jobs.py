"""Which queries and tiles a program takes. Each role works this out for itself."""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from npu_ops.backends.triton.attention._hopper.pipeline import TILE
from npu_ops.backends.triton.views import Value


class Jobs(NamedTuple):
    """Those of one launch. All are constants or the kernel's arguments, and take no registers."""

    count: Value
    places: Value  # as in listing.Lists, from the launch's first query on
    used: Value
    tiles: Value
    second_tile: Value
    heads: Value
    are_split: Value  # by the grid's second axis, which shares out each one's tiles


@gluon.jit
def afresh(x: Value) -> Value:
    """Make the compiler work out again what depends on x, and not keep that from job to job.

    The registers are full, and a spilled value takes as long to come back as a row.
    """
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], gl.int32, False, 1)


@gluon.jit
def query_of(jobs: Jobs, job: Value) -> Value:
    """Return the query, counted from the launch's first, and the job's first head."""
    blocks = gl.cdiv(jobs.heads, TILE)
    return job // blocks, job % blocks * TILE


@gluon.jit
def tiles_of(jobs: Jobs, job: Value) -> Value:
    """Return the first tile and the end of this program's share, and how many tiles the query has
    in the first cache and in both. A share has at least one tile, which may be past the query's."""
    used, exists = jobs.used + 2 * query_of(jobs, job)[0], job < jobs.count
    in_first = gl.load(used, exists, 0)
    in_both = in_first + gl.load(used + 1, exists, 0)
    first, count = gl.to_tensor(0), in_both
    if jobs.are_split:
        span = gl.cdiv(in_both, gl.num_programs(1))
        first = gl.program_id(1) * span
        count = gl.minimum(span, in_both - first)
    return first, first + gl.maximum(count, 1), in_first, in_both
