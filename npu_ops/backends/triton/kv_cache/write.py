"""write_cache and write_quantised_cache. A slot outside the cache is skipped."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from npu_ops.backends.interface import kernel
from npu_ops.backends.triton import views
from npu_ops.backends.triton.kv_cache.slots import find_slot
from npu_ops.backends.triton.launch_cache import launch
from npu_ops.backends.triton.microscaling import mxfp4_codes, store_scale
from npu_ops.backends.triton.numbers import deepseek_codes, load_float
from npu_ops.backends.triton.views import Value, View, at, padded, unspecialised
from npu_ops.ops.kv_cache.calls import WriteCall

BLOCK, _WIDEST_GROUP = 1024, 16384
_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@triton.jit
def _copy(
    cache: View,
    slots: View,
    rows: View,
    pages: Value,
    page_size: Value,
    heads: Value,
    width: Value,
    LANES: tl.constexpr,
) -> None:
    token, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    page, offset, kept = find_slot(slots, token, pages, page_size)
    if kept:
        for first in range(0, width, LANES):
            channels = first + tl.arange(0, LANES)
            items = tl.load(at(rows, 0, token, head, channels), channels < width)
            tl.store(at(cache, page, offset, head, channels), items, channels < width)


@triton.jit
def write_codes(
    cache: View,
    scale_cache: View,
    target: Value,
    rows: View,
    source: Value,
    groups: Value,
    group_width: Value,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
) -> None:
    """Quantise one row. `target` and `source` are its first three indices. uint8 means MXFP4."""
    for first in range(0, groups, GROUPS):
        group, lanes = first + tl.arange(0, GROUPS)[:, None], tl.arange(0, WIDTH)[None, :]
        items, mask = group * group_width + lanes, (group < groups) & (lanes < group_width)
        x = load_float(at(rows, *source, items), mask)
        if cache.base.dtype.element_ty == tl.uint8:
            codes, scale = mxfp4_codes(x)
            pairs = group * (WIDTH // 2) + tl.arange(0, WIDTH // 2)[None, :]
            tl.store(at(cache, *target, pairs), codes, group < groups)
        else:
            codes, scale = deepseek_codes(x, cache.base.dtype.element_ty, POWER_OF_TWO)
            tl.store(at(cache, *target, items), codes, mask)
        store_scale(at(scale_cache, *target, group), scale, group < groups)


@triton.jit
def _quantise(
    cache: View,
    slots: View,
    rows: View,
    pages: Value,
    page_size: Value,
    heads: Value,
    scale_cache: View,
    groups: Value,
    group_width: Value,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    POWER_OF_TWO: tl.constexpr,
) -> None:
    token, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    page, offset, kept = find_slot(slots, token, pages, page_size)
    if kept:
        source, target = (0, token, head), (page, offset, head)
        sizes = groups, group_width
        write_codes(cache, scale_cache, target, rows, source, *sizes, GROUPS, WIDTH, POWER_OF_TWO)


def group_tiling(groups: int, group_width: int) -> tuple[int, int, int]:
    """Return the groups that `write_codes` takes at once, their lanes, and the warps for them."""
    lanes = padded(group_width)
    return min(padded(groups), max(1, BLOCK // lanes)), lanes, max(2, lanes // BLOCK)


def unsupported_groups(values: Tensor, scales: Tensor | None) -> str | None:
    if scales is not None and values.shape[-1] > _WIDEST_GROUP * scales.shape[-1]:
        return f"it takes groups of up to {_WIDEST_GROUP} channels"
    return None


def _unsupported_reason(call: WriteCall) -> str | None:
    return call.unsupported_rank() or unsupported_groups(call.cache, call.scale_cache)


@kernel(
    "write_cache",
    "write_quantised_cache",
    supports={"use_ue8m0"},
    unsupported_reason=_unsupported_reason,
)
def write(call: WriteCall) -> None:
    if call.cache.numel() == 0 or call.rows.numel() == 0:
        return
    cache, slots, rows, scale_cache, power_of_two = call.with_heads()
    if scale_cache is None:
        cache, rows = (each.view(_OF_SIZE[each.itemsize]) for each in (cache, rows))
    pages, page_size, heads, width = cache.shape
    shared = (
        views.bulk_view(cache),
        views.small_view(slots),
        views.bulk_view(rows[None]),
        unspecialised(pages),
        page_size,
        heads,
    )
    grid = (len(slots) * heads,)
    if scale_cache is None:
        launch(_copy, grid, *shared, width, min(padded(width), BLOCK), num_warps=2)
        return
    groups = scale_cache.shape[3]
    at_once, lanes, warps = group_tiling(groups, width // groups)
    launch(
        _quantise,
        grid,
        *shared,
        views.small_view(scale_cache),
        groups,
        width // groups,
        at_once,
        lanes,
        power_of_two,
        num_warps=warps,
    )
