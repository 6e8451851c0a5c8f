"""The cache writers and positions_to_slots. A slot or page outside the cache is skipped."""

import torch
import triton
import triton.language as tl

from npu_ops.backends.interface import kernel
from npu_ops.backends.triton import views
from npu_ops.backends.triton.launch_cache import launch
from npu_ops.backends.triton.numbers import deepseek_codes, load_float, store_float
from npu_ops.backends.triton.rows import REQUESTS_AT_ONCE, Batch, batch_of, find_keys, find_query
from npu_ops.backends.triton.views import Value, View, at, ceil_div, padded, restored, unspecialised
from npu_ops.ops.kv_cache.calls import SlotsCall, WriteCall

_BLOCK, _WIDEST_GROUP = 1024, 16384
_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@triton.jit
def find_slot(slots: View, token: Value, pages: Value, page_size: Value) -> Value:
    """Return its page and offset, and whether the cache has it."""
    slot = tl.load(at(slots, token))
    return slot // page_size, slot % page_size, (slot >= 0) & (slot // page_size < restored(pages))


@triton.jit
def _copy(
    cache: View,
    slots: View,
    rows: View,
    pages: Value,
    page_size: Value,
    heads: Value,
    width: Value,
    BLOCK: tl.constexpr,
) -> None:
    token, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    page, offset, kept = find_slot(slots, token, pages, page_size)
    if kept:
        for first in range(0, width, BLOCK):
            channels = first + tl.arange(0, BLOCK)
            items = tl.load(at(rows, 0, token, head, channels), channels < width)
            tl.store(at(cache, page, offset, head, channels), items, channels < width)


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
        for first in range(0, groups, GROUPS):
            group, lanes = first + tl.arange(0, GROUPS)[:, None], tl.arange(0, WIDTH)[None, :]
            channels, mask = group * group_width + lanes, (group < groups) & (lanes < group_width)
            x = load_float(at(rows, 0, token, head, channels), mask)
            codes, scale = deepseek_codes(x, cache.base.dtype.element_ty, POWER_OF_TWO)
            tl.store(at(cache, page, offset, head, channels), codes, mask)
            store_float(at(scale_cache, page, offset, head, group), scale, group < groups)


@triton.jit
def _to_slots(
    batch: Batch, indices: View, out: View, heads: Value, k: Value, BLOCK: tl.constexpr
) -> None:
    row, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    outer, inner, request, left, _ = find_query(batch, row, tl.arange(0, REQUESTS_AT_ONCE))
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    positions = tl.load(at(indices, outer, inner, head, columns), columns < restored(k), -1)
    used = (positions >= 0) & (positions < tl.where(left > 0, restored(batch.keys.capacity), 0))
    page, offset, used = find_keys(batch.keys, request, 0, positions, used)
    slots = tl.where(used, page.to(tl.int64) * batch.keys.page_size + offset, -1)
    tl.store(at(out, outer, inner, head, columns), slots, columns < restored(k))


def _unsupported_reason(call: WriteCall) -> str | None:
    if reason := call.unsupported_rank():
        return reason
    if (
        call.scale_cache is not None
        and call.cache.shape[-1] > _WIDEST_GROUP * call.scale_cache.shape[-1]
    ):
        return f"it takes groups of up to {_WIDEST_GROUP} channels"
    return None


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
        launch(_copy, grid, *shared, width, min(padded(width), _BLOCK), num_warps=2)
        return
    groups = scale_cache.shape[3]
    lanes = padded(width // groups)
    at_once = min(padded(groups), max(1, _BLOCK // lanes))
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
        num_warps=max(2, lanes // _BLOCK),
    )


@kernel("positions_to_slots", supports={"query_lens", "layout"})
def to_slots(call: SlotsCall) -> None:
    outer, inner, heads, k = call.indices.shape
    if 0 in (call.indices.numel(), call.batch.requests, call.batch.keys.capacity):
        call.out.fill_(-1)
        return
    launch(
        _to_slots,
        (outer * inner * heads, ceil_div(k, _BLOCK)),
        batch_of(call.batch),
        views.small_view(call.indices),
        views.small_view(call.out),
        heads,
        unspecialised(k),
        _BLOCK,
    )
