"""The kernel, which starts the three roles."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from npu_ops.backends.triton.attention._hopper import loaders, pipeline
from npu_ops.backends.triton.attention._hopper.jobs import Jobs
from npu_ops.backends.triton.attention._hopper.pipeline import HALF, ROPE, SHARED, TILE
from npu_ops.backends.triton.attention._hopper.softmax import softmax
from npu_ops.backends.triton.attention._hopper.sums import sum_values
from npu_ops.backends.triton.views import Value


@gluon.jit(
    do_not_specialize=["places", "used", "tiles", "second_tile", "count", "first_row", "tokens"]
)
def attend(
    query: Value,
    parts: Value,
    out: Value,
    results: Value,
    scale: Value,
    places: Value,
    used: Value,
    tiles: Value,
    second_tile: Value,
    count: Value,
    first_row: Value,
    tokens: Value,
    HEADS: gl.constexpr,
    STRIDES: gl.constexpr,
) -> None:
    """`query` is its channels and perhaps its rope, each as (tensor, strides). loaders.py describes
    `parts`. `results` are the lse, the largest logits, the sinks and the partial weights, with
    which `out` is the partial sums. All of those are contiguous, and start at the launch's first
    query. `tokens` is None if the queries are evenly spaced, and `scale` gives powers of two."""
    dtype: gl.constexpr = query[0][0].dtype.element_ty
    quantised: gl.constexpr = parts[2] is not None
    shared = pipeline.allocate(dtype, quantised)
    resident = (gl.allocate_shared_memory(dtype, [1, TILE, HALF], SHARED),)
    if len(query) > 1:
        resident += (gl.allocate_shared_memory(dtype, [1, TILE, ROPE], SHARED),)
    jobs = Jobs(count, places, used, tiles, second_tile, HEADS, results[3] is not None)
    rows = (first_row,)
    if tokens is not None:
        rows += (tokens,)
    # The last lists are the warps and the registers of the second role and the third.
    if quantised:
        staging = loaders.allocate_staging(len(query) == 1)
        gl.warp_specialize(
            [
                (sum_values, (shared, jobs, out, quantised)),
                (softmax, (shared, resident, query, rows, jobs, results, scale, quantised)),
                (loaders.load_quantised, (shared, staging, jobs, parts, STRIDES)),
            ],
            [4, 4],
            [128, 64],
        )
    else:
        gl.warp_specialize(
            [
                (sum_values, (shared, jobs, out, quantised)),
                (softmax, (shared, resident, query, rows, jobs, results, scale, quantised)),
                (loaders.load_floats, (shared, jobs, parts, STRIDES)),
            ],
            [4, 4],
            [136, 56],
        )
