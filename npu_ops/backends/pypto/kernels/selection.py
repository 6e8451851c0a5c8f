"""Top-k over a row of any length: each tile is sorted on a core of its own, then merged.

Tiles are merged from the last to the first, with positions counted from the earliest so far. They
then move by constants alone, which matters: the interpreter reads a run-time offset as 0.
"""

from typing import NamedTuple

import pypto

from npu_ops.backends.pypto.kernels.language import Scalar, Tensor, joined, window

# In falling order, so that a key beats an empty place, which beats the -inf of unseen keys.
_LOWEST_NUMBER, _NOT_A_NUMBER, _EMPTY = -1e38, -2e38, -3e38
_NO_POSITION = -(1 << 30)  # still negative after moving by the longest row
_MERGED_AT_ONCE = 4


class Ranked(NamedTuple):
    scores: Tensor  # fp32
    positions: Tensor  # int32


def empty(rows: int, k: int) -> Ranked:
    pypto.set_vec_tile_shapes(1, k)
    shape = [rows, k]
    return Ranked(
        pypto.full(shape, _EMPTY, pypto.DT_FP32), pypto.full(shape, _NO_POSITION, pypto.DT_INT32)
    )


def sortable(scores: Tensor) -> Tensor:
    """Replace -inf and NaN, for which the sort unit has no order beside the padding."""
    numbers = pypto.maximum(scores, _LOWEST_NUMBER)
    return pypto.where(pypto.eq(scores, scores), numbers, _NOT_A_NUMBER)


def rank_tile(scores: Tensor, seen: list[Scalar], k: int, into: Ranked, place: Scalar) -> None:
    """Store the best k of each row's first `seen` scores as that row's list number `place`."""
    tile = scores.shape[1]
    pypto.set_vec_tile_shapes(1, tile)
    for row, count in enumerate(seen):
        visible = pypto.view(scores, [1, tile], [row, 0], valid_shape=[1, count])
        best = pypto.topk(pypto.fillpad(visible, value=float("-inf")), k)
        for part, whole in zip(best, into, strict=True):
            pypto.assemble(part, [row, place * k], whole)


def merge_before(best: Ranked, lists: Ranked, first: Scalar, count: int, tile: int) -> None:
    """Update `best` with the `count` lists from `first` on, whose tiles precede its own."""
    rows, k = best.scores.shape

    def moved(source: Ranked, row: int, place: Scalar, tiles: int) -> Ranked:
        scores, positions = (window(whole, [1, k], [row, place * k]) for whole in source)
        return Ranked(scores, positions + tiles * tile if tiles else positions)

    merged = []
    for row in range(rows):
        pypto.set_vec_tile_shapes(1, 2 * k)
        left = [moved(lists, row, first + i, i) for i in range(count)] + [
            moved(best, row, 0, count)
        ]
        while len(left) > 1:
            starts = range(0, len(left), _MERGED_AT_ONCE)
            left = [_merge(left[start : start + _MERGED_AT_ONCE]) for start in starts]
        merged += left
    pypto.set_vec_tile_shapes(1, k)
    best.positions[:] = joined([row.positions for row in merged], 0)
    best.scores[:] = joined([row.scores for row in merged], 0)


def _merge(lists: list[Ranked]) -> Ranked:
    if len(lists) == 1:
        return lists[0]
    k = lists[0].scores.shape[1]
    pypto.set_vec_tile_shapes(1, 2 * k)
    scores, picked = pypto.topk(joined([each.scores for each in lists], 1), k)
    pypto.set_vec_tile_shapes(1, len(lists) * k)
    return Ranked(scores, pypto.gather(joined([each.positions for each in lists], 1), 1, picked))


def padded_positions(best: Ranked, k: int) -> Tensor:
    rows, kept = best.positions.shape
    pypto.set_vec_tile_shapes(1, kept)
    return pypto.maximum(window(best.positions, [rows, k], [0, 0]), -1)
