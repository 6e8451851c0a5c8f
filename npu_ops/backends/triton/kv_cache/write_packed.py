"""write_packed_cache, whose row writer the compressor uses too."""

from typing import NamedTuple

import triton
import triton.language as tl

from npu_ops.backends.interface import kernel
from npu_ops.backends.triton.kv_cache.slots import find_slot
from npu_ops.backends.triton.kv_cache.write import (
    BLOCK,
    group_tiling,
    unsupported_groups,
    write_codes,
)
from npu_ops.backends.triton.launch_cache import launch
from npu_ops.backends.triton.microscaling import scales_to_store
from npu_ops.backends.triton.numbers import narrowed, widened
from npu_ops.backends.triton.views import (
    Value,
    View,
    at,
    bulk_view,
    padded,
    small_view,
    unspecialised,
)
from npu_ops.ops.kv_cache.calls import PackedWriteCall, StoredRows


class PackedCache(NamedTuple):
    """A row's first channels go to codes, if it has any, and the rest to floats."""

    codes: View | None
    scales: View | None
    floats: View | None
    groups: tl.constexpr
    group_width: tl.constexpr
    groups_at_once: tl.constexpr
    group_lanes: tl.constexpr
    float_width: tl.constexpr
    float_lanes: tl.constexpr
    power_of_two: tl.constexpr


def packed_cache(cache: StoredRows, power_of_two: bool) -> tuple[PackedCache, int]:
    """Also return the warps that `write_row` needs."""
    values, scales, rope = cache
    codes, floats = (None, values) if scales is None else (values, rope)
    groups = 0 if scales is None else scales.shape[3]
    group_width = cache.value_width // groups if groups else 0
    *tiling, warps = group_tiling(groups, group_width)
    rest = cache.width - groups * group_width
    sizes = groups, group_width, *tiling, rest, min(padded(rest), BLOCK), power_of_two
    parts = bulk_view(codes), scales_to_store(scales), bulk_view(floats)
    return PackedCache(*parts, *map(tl.constexpr, sizes)), warps


@triton.jit
def write_row(cache: PackedCache, target: Value, rows: View, source: Value) -> None:
    """`target` and `source` are the row's first three indices."""
    if cache.groups > 0:
        write_codes(
            cache.codes,
            cache.scales,
            target,
            rows,
            source,
            cache.groups,
            cache.group_width,
            cache.groups_at_once,
            cache.group_lanes,
            cache.power_of_two,
        )
    if cache.floats is not None:
        for first in range(0, cache.float_width, cache.float_lanes):
            channels = first + tl.arange(0, cache.float_lanes)
            in_row = channels < cache.float_width
            x = tl.load(at(rows, *source, channels + cache.groups * cache.group_width), in_row)
            if x.dtype != cache.floats.base.dtype.element_ty:
                x = narrowed(widened(x), cache.floats.base.dtype.element_ty)
            tl.store(at(cache.floats, *target, channels), x, in_row)


@triton.jit
def _write_packed(
    cache: PackedCache, slots: View, rows: View, pages: Value, page_size: Value, heads: Value
) -> None:
    token, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    page, offset, kept = find_slot(slots, token, pages, page_size)
    if kept:
        write_row(cache, (page, offset, head), rows, (0, token, head))


def _unsupported_reason(call: PackedWriteCall) -> str | None:
    return unsupported_groups(call.cache.values, call.cache.scales)


@kernel("write_packed_cache", supports={"use_ue8m0"}, unsupported_reason=_unsupported_reason)
def run(call: PackedWriteCall) -> None:
    if call.cache.values.numel() == 0 or call.rows.numel() == 0:
        return
    cache, warps = packed_cache(call.cache, call.power_of_two)
    pages, page_size, heads, _ = call.cache.values.shape
    launch(
        _write_packed,
        (len(call.slots) * heads,),
        cache,
        small_view(call.slots),
        bulk_view(call.rows[None]),
        unspecialised(pages),
        page_size,
        heads,
        num_warps=warps,
    )
