"""Which queries and tiles a program takes. Each role works this out for itself."""

from typing import NamedTuple

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from npu_ops.backends.triton.attention._hopper.pipeline import TILE
from npu_ops.backends.triton.views import Value


class Jobs(NamedTuple):
    """Those of one launch. The grid's second axis splits each one's tiles."""

    count: Value
    first_row: Value
    places: Value  # as in listing.Lists, from the first row on
    used: Value
    tiles: Value
    second_tile: Value
    heads: gl.constexpr


@gluon.jit
def query_of(jobs: Jobs, job: Value) -> Value:
    """Return the query, counted from the launch's first, and the job's first head."""
    blocks: gl.constexpr = (jobs.heads + TILE - 1) // TILE
    return job // blocks, job % blocks * TILE


@gluon.jit
def tiles_of(jobs: Jobs, job: Value) -> Value:
    """Return the first tile and the end of this program's share, and how many tiles the query has
    in the first cache and in both. A share has at least one tile, which may be past the query's."""
    used, exists = jobs.used + 2 * query_of(jobs, job)[0], job < jobs.count
    in_first = gl.load(used, exists, 0)
    in_both = in_first + gl.load(used + 1, exists, 0)
    span = gl.cdiv(in_both, gl.num_programs(1))
    first = gl.program_id(1) * span
    return first, first + gl.maximum(gl.minimum(span, in_both - first), 1), in_first, in_both
