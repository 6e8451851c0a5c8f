"""Launches the Hopper kernel for both attention ops, and says which caches it takes."""

import importlib
from typing import NamedTuple

import torch
from torch import Tensor

from npu_ops.backends.triton.attention import flash, listing, planning
from npu_ops.backends.triton.attention.planning import HOPPER_TILE
from npu_ops.backends.triton.launch_cache import launch
from npu_ops.backends.triton.microscaling import as_words
from npu_ops.backends.triton.runtime import gpu_of, has_gluon
from npu_ops.ops.attention.calls import KeySource
from npu_ops.ops.kv_cache.calls import StoredRows

_V4_ROW = [(torch.float8_e4m3fn, 448), (torch.float8_e8m0fnu, 7), (torch.bfloat16, 64)]
# Longer lists may differ widely in length, which the GPU's own scheduler balances better.
_MOST_TILES_TO_STAY = 40


class Cache(NamedTuple):
    parts: tuple[Tensor | None, ...]  # values, rope and scales
    steps: tuple[int, ...]  # as `listing.in_waves` takes them
    strides: tuple[int, ...]  # each part's items in one step


def suits(queries: list[Tensor], *contiguous: Tensor | None) -> bool:
    return (
        has_gluon(gpu_of(queries[0].device))
        and all(map(_in_whole_vectors, queries))
        and all(x is None or x.is_contiguous() for x in contiguous)
    )


def _in_whole_vectors(query: Tensor) -> bool:
    """Triton knows a stride's alignment only if it is a multiple of 16 items."""
    *strides, last = query.stride()
    return last == 1 and all(x % 16 == 0 for x in (query.data_ptr(), *strides))


def _evenly_spaced(x: Tensor) -> bool:
    """Whether one stride steps through its first two axes."""
    return len(x) == 1 or x.stride(0) == x.shape[1] * x.stride(1)


def _steps(part: Tensor, unit: int = 16) -> tuple[int, ...]:
    """The strides of its pages and rows, in units of bytes. Empty if they are not whole units, or
    if a row's place could pass int32."""
    (pages, rows), size = part.shape[:2], part.itemsize
    page, row = part.stride(0) * size * (pages > 1), part.stride(1) * size * (rows > 1)
    is_aligned = part.stride(3) == 1 and part.data_ptr() % unit == page % unit == row % unit == 0
    fits = (pages - 1) * page + (rows - 1) * row < unit << 31
    return (page // unit, row // unit) if is_aligned and fits else ()


def mla_cache(rows: StoredRows) -> Cache | None:
    """Its parts may each have their own stride, so a place is a row's number."""
    key, scales, rope = rows
    if rope is None or (key.shape[3], rope.shape[3]) != (512, 64):
        return None
    if scales is not None and (scales.shape[3], scales.dtype) != (4, torch.float32):
        return None

    def is_aligned(x: Tensor) -> bool:
        return x.stride(3) == 1 and x.data_ptr() % 16 == x.stride(1) * x.itemsize % 16 == 0

    parts = key, rope, scales
    if key.shape[:2].numel() >= 2**31:
        return None
    if not all(x is None or (_evenly_spaced(x) and is_aligned(x)) for x in parts):
        return None
    return Cache(parts, (key.shape[1], 1), tuple(0 if x is None else x.stride(1) for x in parts))


def v4_cache(rows: StoredRows) -> Cache | None:
    """Its pages may be padded, so a place counts 16 bytes, and that of a row's scales 8."""
    values, scales, rope = rows
    if not (steps := _steps(values)):
        return None
    if scales is None:
        is_whole = rope is None and (values.itemsize, values.shape[3]) == (2, 512)
        return Cache((values, None, None), steps, (8, 0, 0)) if is_whole else None
    if rope is None or [(x.dtype, x.shape[3]) for x in (values, scales, rope)] != _V4_ROW:
        return None
    exponents = as_words(scales, torch.int64)
    if exponents is None or _steps(rope) != steps or not (scale_steps := _steps(exponents, 8)):
        return None
    return Cache((values, rope, exponents), steps + scale_steps, (16, 8, 1))


def attend(
    queries: list[Tensor],
    sources: list[KeySource],
    caches: list[Cache],
    results: flash.Results,
    scale: float,
) -> None:
    """`queries` are the query and, for MLA, its rope."""
    kernel = importlib.import_module(f"{__package__}._hopper.kernel").attend
    out, (_, tokens, heads, _) = results.out.base, queries[0].shape
    lse, max_logits = (
        None if x is None else x.base.flatten(0, 1) for x in (results.lse, results.max_logits)
    )
    sinks = None if results.sinks is None else results.sinks.base
    if tokens == 1:
        queries = [x.transpose(0, 1) for x in queries]
    is_even = all(map(_evenly_spaced, queries))
    pairs = zip(caches[0].parts, caches[-1].parts, strict=True)
    parts = tuple(None if pair[0] is None else pair for pair in pairs)
    steps, most = [x.steps for x in caches], gpu_of(out.device).multiprocessors
    for lists, rows, tiles in listing.in_waves(out, sources, steps, HOPPER_TILE):
        for split in planning.split_last_wave(out, rows, sum(tiles) * HOPPER_TILE):
            (jobs, spans), (partial_sums, partial_weights) = split.grid, split.partials
            first, stays = split.rows.start, spans == 1 and sum(tiles) <= _MOST_TILES_TO_STAY
            statistics = [None if x is None or spans > 1 else x[first:] for x in (lse, max_logits)]
            launch(
                kernel,
                (min(jobs, most) if stays else jobs, spans),
                tuple((x, x.stride()) for x in queries),
                parts,
                out.flatten(0, 1)[first:] if partial_sums is None else partial_sums,
                (*statistics, sinks, partial_weights),
                scale * flash.LOG2_OF_E.value,
                *(x[first - rows.start :] for x in (lists.places, lists.used)),
                sum(tiles),
                tiles[0],
                jobs,
                first,
                None if is_even else tokens,
                heads,
                caches[0].strides,
                launch_pdl=True,
                num_warps=8,
            )
            planning.merge_spans(out, results, split)
