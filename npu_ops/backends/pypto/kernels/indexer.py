"""The indexer's loops: requests, groups of tokens, segments of keys, tiles and pages.

Every scratch tensor has a fixed shape and belongs to one loop step. PyPTO orders tasks by the cells
of such tensors that they touch; given a run-time shape, it lets a reader start before the writers.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import pypto

from npu_ops.backends.pypto.indexer.options import Selecting
from npu_ops.backends.pypto.kernels import scoring, selection
from npu_ops.backends.pypto.kernels.language import (
    Scalar,
    Tensor,
    clamped,
    each,
    stage,
    steps,
    window,
)
from npu_ops.backends.pypto.kernels.scoring import Inputs
from npu_ops.backends.pypto.kernels.selection import Range, Ranked
from npu_ops.ops.indexer.calls import Tiling

_SEGMENT_TILES = 8
_MERGE_STEPS = (_SEGMENT_TILES, 2)
_SORT_GRAIN = 32
# With a third of two default tiles in each cube task, 16 tiles are one wave on the 24 cube cores.
_LONG_TASK, _TILES_A_WAVE = {-1: 43}, 16
_MOST_PAIRED_PAGES = 64  # in a tile; every page is unrolled

# For a request: its first token, and how many it has.
TokensOf = Callable[[Scalar], tuple[Scalar, Scalar]]


class Outputs(NamedTuple):
    indices: Tensor  # int32 [tokens, 1, k]
    scores: Tensor | None = None  # fp32, like the indices
    factors: Tensor | None = None  # fp32 [tokens, 1], by which the scores are multiplied


def decode(inputs: Inputs, indices: Tensor, tiling: Tiling) -> None:
    """Fill `indices` for requests that all have the same number of tokens."""
    count = inputs.weights.shape[0] // inputs.table.shape[0]
    _select(inputs, lambda at: (at * count, count), None, Outputs(indices), Selecting(tiling))


def ragged(inputs: Inputs, spans: Tensor, ranges: Tensor, out: Outputs, form: Selecting) -> None:
    """Select for the tokens in `spans` [requests, 2], among the keys in `ranges` [tokens, 2].

    Both hold a start and an end.
    """
    _select(inputs, lambda at: (spans[at, 0], spans[at, 1] - spans[at, 0]), ranges, out, form)


def decode_unflattened(tensors: Inputs, indices: Tensor, tiling: Tiling) -> None:
    """`decode`, for tensors in the shapes that lightning_indexer_decode takes."""
    tokens, heads, width = tensors.query.shape
    pages, page_size, _, _ = tensors.key.shape
    for _ in stage("flatten"):
        flat = tensors._replace(
            query=pypto.reshape(tensors.query, [tokens * heads, width], inplace=True),
            key=pypto.reshape(tensors.key, [pages * page_size, width], inplace=True),
            key_scale=pypto.reshape(tensors.key_scale, [pages, page_size], inplace=True),
        )
    decode(flat, indices, tiling)


def _select(
    inputs: Inputs, tokens_of: TokensOf, ranges: Tensor, out: Outputs, form: Selecting
) -> None:
    """Fill the outputs for the tokens that belong to a request."""
    (requests, entries), tiling = inputs.table.shape, form.tiling

    def seen(token: Scalar, end: Scalar) -> Range:
        if not form.has_ranges:
            return Range(None, end)
        return Range(ranges[token, 0], pypto.min(end, ranges[token, 1]))

    for request in each("request", requests):
        pypto.set_pass_options(
            cube_l1_reuse_setting=dict(tiling.cube_l1_reuse_setting),
            vec_nbuffer_setting=dict(tiling.vec_nbuffer_setting),
        )
        keys = clamped(inputs.key_lens[request], entries * inputs.key_scale.shape[1])
        first, count = tokens_of(request)
        for token, rows in steps("token", count, [tiling.s1_tile]):
            ends = [
                keys - (count - 1 - token - row) if form.causal else keys for row in range(rows)
            ]
            by_row = [seen(first + token + row, end) for row, end in enumerate(ends)]
            _select_rows(inputs, tiling, request, first + token, by_row, out)


def _select_rows(
    inputs: Inputs, tiling: Tiling, request: Scalar, token: Scalar, seen: list[Range], out: Outputs
) -> None:
    """Select for neighbouring tokens, which share each page's load."""
    rows, k, page_size = len(seen), out.indices.shape[2], inputs.key_scale.shape[1]
    kept = _SORT_GRAIN * pypto.ceildiv(k, _SORT_GRAIN)
    tile_pages = max(tiling.topk_tile // page_size, pypto.ceildiv(kept, page_size))
    tile, segment_pages = tile_pages * page_size, tile_pages * _SEGMENT_TILES

    for _ in stage(f"start_{rows}"):
        weights = scoring.head_weights(inputs, token, rows)
        best = selection.empty(rows, kept)
    score = partial(scoring.score_pages, inputs, tiling, token, weights, request)

    def rank(scores: Tensor, entry: Scalar, lists: Ranked, place: Scalar) -> None:
        in_tile = [
            Range(*(x if x is None else clamped(x - entry * page_size, tile) for x in bounds))
            for bounds in seen
        ]
        selection.rank_tile(scores, in_tile, kept, lists, place)

    all_pages = pypto.ceildiv(reduce(pypto.max, (end for _, end in seen), 0), page_size)
    segments = pypto.ceildiv(all_pages, segment_pages)
    for done in each(f"segment_{rows}", segments):
        start = (segments - 1 - done) * segment_pages
        pages = pypto.min(all_pages - start, segment_pages)
        full_tiles, tiles = pages // tile_pages, pypto.ceildiv(pages, tile_pages)
        shape = [rows, _SEGMENT_TILES * kept]
        lists = Ranked(pypto.Tensor(shape, pypto.DT_FP32), pypto.Tensor(shape, pypto.DT_INT32))

        paired = 0
        if tiling == Tiling() and tile_pages <= _MOST_PAIRED_PAGES:
            # Fewer and longer tasks wait less for the scheduler, if they still fill every core.
            groups = pypto.max(inputs.table.shape[0], inputs.weights.shape[0] // tiling.s1_tile)
            waves = groups * (all_pages // tile_pages) // _TILES_A_WAVE
            paired = full_tiles // 2 * 2 * pypto.min(waves, 1)
            for pair in each(f"two_tiles_{rows}", 0, paired, 2):
                pypto.set_pass_options(cube_l1_reuse_setting=_LONG_TASK)
                for place in (pair, pair + 1):
                    entry = start + place * tile_pages
                    rank(selection.sortable(score(entry, tile_pages)), entry, lists, place)

        for place in each(f"full_tile_{rows}", paired, full_tiles):
            entry = start + place * tile_pages
            rank(selection.sortable(score(entry, tile_pages)), entry, lists, place)

        for place in each(f"last_tile_{rows}", full_tiles, tiles):
            entry = start + place * tile_pages
            scores = pypto.Tensor([rows, tile], pypto.DT_FP32)
            sizes = [size for size in tiling.unroll_list if size < tile_pages]
            for page, count in steps(f"page_{rows}", pages % tile_pages, sizes):
                part = selection.sortable(score(entry + page, count, whole_tile=False))
                pypto.assemble(part, [0, page * page_size], scores)
            for _ in stage(f"rank_{rows}"):
                rank(scores, entry, lists, place)

        for merged, count in steps(f"merge_{rows}", tiles, _MERGE_STEPS):
            selection.merge_before(best, lists, tiles - merged - count, count, tile)

    for _ in stage(f"finish_{rows}"):
        results = [selection.padded_positions(best, k)]
        if out.scores is not None:
            factors = window(out.factors, [rows, 1], [token, 0])
            results.append(selection.true_scores(best, k, factors))
        for result, whole in zip(results, out, strict=False):
            pypto.set_vec_tile_shapes(1, kept)
            by_token = pypto.reshape(result, [rows, 1, k])
            pypto.set_vec_tile_shapes(1, 1, kept)
            pypto.assemble(by_token, [token, 0, 0], whole)
