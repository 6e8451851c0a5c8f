"""Top-k over a row of any length: each tile is sorted on a core of its own, then merged.

Tiles are merged from the last to the first, with positions counted from the earliest so far. They
then move by constants alone, which matters: the interpreter reads a run-time offset as 0.
"""

from contextlib import nullcontext
from typing import NamedTuple

import pypto

from npu_ops.backends.pypto.kernels.language import Scalar, Tensor, joined, one_task, window

# In falling order, so that a key beats an empty place, which beats the -inf of unseen keys.
_LOWEST_NUMBER, _NOT_A_NUMBER, _EMPTY = -1e38, -2e38, -3e38
_NO_POSITION = -(1 << 30)  # still negative after moving by the longest row
_MERGED_AT_ONCE = 4


class Ranked(NamedTuple):
    scores: Tensor  # fp32
    positions: Tensor  # int32


class Range(NamedTuple):
    start: Scalar | None  # None for 0, which needs no mask
    end: Scalar


def empty(rows: int, k: int) -> Ranked:
    pypto.set_vec_tile_shapes(rows, k)
    shape = [rows, k]
    return Ranked(
        pypto.full(shape, _EMPTY, pypto.DT_FP32), pypto.full(shape, _NO_POSITION, pypto.DT_INT32)
    )


def sortable(scores: Tensor) -> Tensor:
    """Replace -inf and NaN, for which the sort unit has no order beside the padding."""
    numbers = pypto.maximum(scores, _LOWEST_NUMBER)
    return pypto.where(pypto.eq(scores, scores), numbers, _NOT_A_NUMBER)


def rank_tile(scores: Tensor, seen: list[Range], k: int, into: Ranked, place: Scalar) -> None:
    """Store the best k of the scores that each row sees as that row's list number `place`."""
    tile = scores.shape[1]

    def leading(row: int, count: Scalar) -> Tensor:
        part = pypto.view(scores, [1, tile], [row, 0], valid_shape=[1, count])
        return pypto.fillpad(part, value=float("-inf"))

    pypto.set_vec_tile_shapes(1, tile)
    for row, (start, end) in enumerate(seen):
        visible = leading(row, end)
        if start is not None:
            hidden = pypto.gt(leading(row, start), _EMPTY)
            visible = pypto.where(hidden, float("-inf"), visible)
        best = pypto.topk(visible, k)
        for part, whole in zip(best, into, strict=True):
            pypto.assemble(part, [row, place * k], whole)


def merge_before(best: Ranked, lists: Ranked, first: Scalar, count: int, tile: int) -> None:
    """Update `best` with the `count` lists from `first` on, whose tiles precede its own."""
    rows, k = best.scores.shape

    def moved(source: Ranked, row: int, place: Scalar, tiles: range) -> Ranked:
        """Neighbouring lists come in one load, whose latency outweighs its size."""
        shape = [1, len(tiles) * k]
        pypto.set_vec_tile_shapes(*shape)
        scores, positions = (window(whole, shape, [row, place * k]) for whole in source)
        if count == 1:  # this saves a task that only loads them, but more lists leave it no room
            scores = scores * 1.0
        shifts = [pypto.full([1, k], i * tile, pypto.DT_INT32) for i in tiles]
        return Ranked(scores, positions + joined(shifts, 1))

    # Several rows take a core each. One alone spreads its first round, which needs no `best`.
    spread = rows == 1 and count >= _MERGED_AT_ONCE
    whole_row, first_round = (nullcontext, one_task) if spread else (one_task, nullcontext)
    merged = []
    for row in range(rows):
        with whole_row():
            left = []
            for start in range(0, count, _MERGED_AT_ONCE):
                tiles = range(start, min(start + _MERGED_AT_ONCE, count))
                with first_round():
                    some = moved(lists, row, first + start, tiles)
                    left.append(some if count < _MERGED_AT_ONCE else _best_of(some, k))
            left.append(moved(best, row, 0, range(count, count + 1)))
            pypto.set_vec_tile_shapes(1, _MERGED_AT_ONCE * k)
            merged.append(_best_of(Ranked(*(joined(x, 1) for x in zip(*left, strict=True))), k))
    pypto.set_vec_tile_shapes(1, k)
    best.positions[:] = joined([row.positions for row in merged], 0)
    best.scores[:] = joined([row.scores for row in merged], 0)


def _best_of(lists: Ranked, k: int) -> Ranked:
    pypto.set_vec_tile_shapes(1, lists.scores.shape[1])
    scores, picked = pypto.topk(lists.scores, k)
    return Ranked(scores, pypto.gather(lists.positions, 1, picked))


def padded_positions(best: Ranked, k: int) -> Tensor:
    rows, kept = best.positions.shape
    pypto.set_vec_tile_shapes(1, kept)
    return pypto.maximum(window(best.positions, [rows, k], [0, 0]), -1)


def true_scores(best: Ranked, k: int, factors: Tensor) -> Tensor:
    """Return the scores times each row's factor, with -inf and NaN put back."""
    rows, kept = best.scores.shape
    pypto.set_vec_tile_shapes(1, kept)
    scores = window(best.scores, [rows, k], [0, 0])
    scaled = pypto.where(pypto.le(scores, _LOWEST_NUMBER), float("-inf"), scores * factors)
    return pypto.where(pypto.eq(scores, _NOT_A_NUMBER), float("nan"), scaled)
