"""What both attention ops plan alike: a kernel's rows, and a split to fill the GPU."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from npu_ops.backends.triton.attention import flash
from npu_ops.backends.triton.dependent_launch import dependent_launch
from npu_ops.backends.triton.launch_cache import launch, scratch
from npu_ops.backends.triton.microscaling import scales_to_load
from npu_ops.backends.triton.runtime import gpu_of
from npu_ops.backends.triton.views import bulk_view, ceil_div, padded, unspecialised

HOPPER_TILE = 64  # heads and keys
_MOST_SPANS, _CHUNK = 32, 128


class Tiling(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int


class Split(NamedTuple):
    rows: range  # queries
    grid: tuple[int, int]  # blocks of heads, spans
    span: int
    partials: tuple[Tensor | None, ...]


def rows_of(items: Tensor | None, scales: Tensor | None = None, chunk: int = _CHUNK) -> flash.Rows:
    width, groups = 0 if items is None else items.shape[3], 1 if scales is None else scales.shape[3]
    sizes = width, min(chunk, padded(width, 16)), width // groups
    return flash.Rows(bulk_view(items), scales_to_load(scales), *map(tl.constexpr, sizes))


def product_dtype(query: Tensor, operands: Iterable[Tensor | None]) -> torch.dtype:
    same = all(x is None or x.itemsize == 1 or x.dtype == query.dtype for x in operands)
    return query.dtype if same else torch.float32


def in_triton(dtype: torch.dtype) -> tl.dtype:
    return getattr(tl, str(dtype).removeprefix("torch."))


def split_keys(out: Tensor, rows: range, blocks_a_row: int, k: int, keys_at_once: int) -> Split:
    (_, _, heads, width), blocks = out.shape, len(rows) * blocks_a_row
    spans = _best_spans(blocks, ceil_div(k, keys_at_once), gpu_of(out.device).multiprocessors)
    span = ceil_div(k, spans * keys_at_once) * keys_at_once
    if (spans := ceil_div(k, span)) == 1:
        return Split(rows, (blocks, 1), span, (None, None))
    count, widths = len(rows) * heads * spans, (padded(width, 16), 2)
    partials = tuple(scratch((count, n), torch.float32, out.device) for n in widths)
    return Split(rows, (blocks, spans), span, partials)


def split_last_wave(out: Tensor, rows: range, k: int) -> list[Split]:
    """For Hopper's kernels. Only the queries beyond the last full wave of programs are split."""
    blocks = ceil_div(out.shape[2], HOPPER_TILE)
    a_wave = max(1, gpu_of(out.device).multiprocessors // blocks)
    waves, beyond = divmod(len(rows), a_wave)
    whole = waves * a_wave if 0 < beyond <= a_wave // 2 and waves < 8 else 0
    last = split_keys(out, rows[whole:], blocks, k, HOPPER_TILE)
    return [Split(rows[:whole], (whole * blocks, 1), k, (None, None)), last] if whole else [last]


@functools.lru_cache(maxsize=256)
def _best_spans(blocks: int, tiles: int, multiprocessors: int) -> int:
    """A program costs its tiles, about three more to start and finish, and three to be merged."""
    most = min(_MOST_SPANS, tiles, max(1, 4 * multiprocessors // blocks))

    def cost(spans: int) -> int:
        waves = ceil_div(blocks * spans, multiprocessors)
        return waves * (ceil_div(tiles, spans) + (3 if spans == 1 else 6))

    return min(range(1, most + 1), key=cost)


def merge_spans(out: Tensor, results: flash.Results, split: Split) -> None:
    if (spans := split.grid[1]) > 1:
        _, tokens, heads, width = out.shape
        launch(
            flash.merge,
            (len(split.rows) * heads,),
            results,
            *split.partials,
            *map(unspecialised, (tokens, split.rows.start, spans)),
            heads,
            padded(spans, 4),
            padded(width, 16),
            **dependent_launch(out.device),
        )
