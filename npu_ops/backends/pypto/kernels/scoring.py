"""The indexer's scores: two products on the cube, and the key scales from vector cores."""

from typing import NamedTuple

import pypto

from npu_ops.backends.pypto.indexer.options import FIXPIPE_DIVISOR
from npu_ops.backends.pypto.kernels.language import (
    Scalar,
    Tensor,
    cast,
    clamped,
    joined,
    one_task,
    window,
)
from npu_ops.ops.indexer.calls import Tiling

# The fixpipe applies both on the way to fp16. The factor keeps the order.
_RELU_AND_SCALE = {"scale": 1 / FIXPIPE_DIVISOR, "relu_type": pypto.ReLuType.RELU}
_SCALES_A_TASK, _VECTOR_KEYS = 4096, 2048


class Inputs(NamedTuple):
    query: Tensor  # int8 [tokens * heads, width]
    query_scale: Tensor  # fp16 [tokens, heads]
    key: Tensor  # int8 [pages * page_size, width]
    key_scale: Tensor  # any float [pages, page_size]
    weights: Tensor  # fp16 [tokens, heads]
    key_lens: Tensor  # int32 [requests]
    table: Tensor  # int32 [requests, entries]


def head_weights(inputs: Inputs, token: Scalar, rows: int) -> Tensor:
    """Return [rows, rows * heads] with each token's weights on the diagonal.

    One product with it then sums the heads of all those tokens.
    """
    shape = [1, inputs.weights.shape[1]]
    pypto.set_vec_tile_shapes(rows, rows * shape[1])
    with one_task():  # so that each cube task waits for that one alone
        lines = []
        for row in range(rows):
            at = [token + row, 0]
            own = window(inputs.weights, shape, at) * window(inputs.query_scale, shape, at)
            zeros = [pypto.full(shape, 0.0, pypto.DT_FP16) for _ in range(rows - 1)]
            lines.append(joined([*zeros[:row], own, *zeros[row:]], 1))
        return joined(lines, 0) * 1.0


def score_pages(
    inputs: Inputs,
    tiling: Tiling,
    token: Scalar,
    weights: Tensor,
    request: Scalar,
    entry: Scalar,
    count: int,
    whole_tile: bool = True,
) -> Tensor:
    """Return fp32 [rows, count * page_size] for `count` table entries from `entry` on."""
    rows, all_heads = weights.shape
    cached, page_size = inputs.key_scale.shape
    width = inputs.query.shape[1]
    pages = [clamped(inputs.table[request, entry + i], cached - 1) for i in range(count)]

    query = window(inputs.query, [all_heads, width], [token * all_heads // rows, 0])
    sums = []
    for page in pages:
        keys = window(inputs.key, [page_size, width], [page * page_size, 0])
        _set_cube_tile(tiling.c1_tile)
        active = pypto.matmul(
            query, keys, pypto.DT_FP16, b_trans=True, extend_params=_RELU_AND_SCALE
        )
        _set_cube_tile(tiling.c2_tile)
        sums.append(pypto.matmul(weights, active, pypto.DT_FP32))

    pypto.set_vec_tile_shapes(rows, page_size)
    all_sums = _side_by_side(sums)
    if whole_tile:
        scales = _collected_early(inputs.key_scale, pages)
        pypto.set_vec_tile_shapes(1, count * page_size)
        return all_sums * scales
    # For a few pages, tasks that only collect scales would hold up more than they save.
    scales = _side_by_side([window(inputs.key_scale, [1, page_size], [page, 0]) for page in pages])
    # With one tile for all, the compiler would load each page's scales in a task of their own.
    tile_pages = max(1, min(_VECTOR_KEYS // page_size, count // 2))
    pypto.set_vec_tile_shapes(rows, tile_pages * page_size)
    return all_sums * cast(scales, pypto.DT_FP32)


def _collected_early(key_scale: Tensor, pages: list[Scalar]) -> Tensor:
    """Return fp32 [1, keys], from tasks that wait for nothing and so run while the cube does."""
    page_size = key_scale.shape[1]
    at_once = max(1, _SCALES_A_TASK // page_size)
    scales = pypto.Tensor([1, len(pages) * page_size], pypto.DT_FP32)
    for first in range(0, len(pages), at_once):
        some = pages[first : first + at_once]
        pypto.set_vec_tile_shapes(1, len(some) * page_size)
        with one_task():  # without the products, each page would have a task of its own
            parts = [window(key_scale, [1, page_size], [page, 0]) for page in some]
            parts = [x * 1.0 if x.dtype == pypto.DT_FP32 else cast(x, pypto.DT_FP32) for x in parts]
            pypto.assemble(joined(parts, 1) * 1.0, [0, first * page_size], scales)
    return scales


def _side_by_side(parts: list[Tensor]) -> Tensor:
    """Like a concatenation, but each part is stored in place and is not copied."""
    rows, columns = parts[0].shape
    whole = pypto.Tensor([rows, len(parts) * columns], parts[0].dtype)
    for i, part in enumerate(parts):
        pypto.assemble(part, [0, i * columns], whole)
    return whole


def _set_cube_tile(sizes: tuple[int, ...]) -> None:
    pypto.set_cube_tile_shapes(list(sizes[0:2]), list(sizes[2:4]), list(sizes[4:6]))
