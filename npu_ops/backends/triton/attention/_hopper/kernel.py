"""The kernel, which starts the three roles."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from npu_ops.backends.triton.attention._hopper import loaders, pipeline, softmax, sums
from npu_ops.backends.triton.attention._hopper.jobs import Jobs
from npu_ops.backends.triton.attention._hopper.pipeline import HALF, ROPE, SHARED, TILE
from npu_ops.backends.triton.attention.listing import Lists
from npu_ops.backends.triton.views import Value, restored


@gluon.jit
def attend(
    query: Value,
    parts: Value,
    lists: Lists,
    out: Value,
    results: Value,
    scale: Value,
    tokens: Value,
    first_row: Value,
    count: Value,
    HEADS: gl.constexpr,
    STRIDES: gl.constexpr,
) -> None:
    """`query` is its channels and perhaps its rope, each as (tensor, strides). loaders.py describes
    `parts`. `results` are the lse, the largest logits, the sinks and the partial weights, with
    which `out` is the partial sums. All of those are contiguous."""
    dtype: gl.constexpr = query[0][0].dtype.element_ty
    quantised: gl.constexpr = parts[2] is not None
    shared = pipeline.allocate(dtype, quantised)
    resident = (gl.allocate_shared_memory(dtype, [TILE, HALF], SHARED),)
    if len(query) > 1:
        resident += (gl.allocate_shared_memory(dtype, [TILE, ROPE], SHARED),)
    first_row, tiles, tokens = restored(first_row), restored(lists.tiles), restored(tokens)
    skipped = first_row - restored(lists.first_row)
    places, used = lists.places + skipped * tiles * TILE, lists.used + 2 * skipped
    jobs = Jobs(restored(count), first_row, places, used, tiles, restored(lists.second_tile), HEADS)
    if quantised:
        staging = loaders.allocate_staging(len(query) == 1)
        gl.warp_specialize(
            [
                (sums.sum_values, (shared, jobs, out, results[3] is not None, quantised)),
                (
                    softmax.softmax,
                    (shared, resident, query, tokens, jobs, results, scale, quantised),
                ),
                (loaders.load_quantised, (shared, staging, jobs, parts, STRIDES)),
            ],
            [4, 4],
            [128, 64],
        )
    else:
        gl.warp_specialize(
            [
                (sums.sum_values, (shared, jobs, out, results[3] is not None, quantised)),
                (
                    softmax.softmax,
                    (shared, resident, query, tokens, jobs, results, scale, quantised),
                ),
                (loaders.load_floats, (shared, jobs, parts, STRIDES)),
            ],
            [4, 4],
            [136, 56],
        )
