"""All six quantising ops. A program takes one block, or a column of one-row blocks."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from npu_ops.backends.interface import kernel
from npu_ops.backends.triton import views
from npu_ops.backends.triton.launch_cache import launch
from npu_ops.backends.triton.numbers import (
    INFINITY_BITS,
    divided,
    from_bits,
    load_float,
    quotient,
    saturated_quotient,
    size_bits,
    to_codes,
    up_to_power_of_two,
)
from npu_ops.backends.triton.views import Value, View, at, ceil_div, padded, restored, unspecialised
from npu_ops.formats import hifloat8
from npu_ops.formats.quantised import HIFLOAT8
from npu_ops.ops.quantisation.calls import QUANTISING_OPS, VENDOR_OPTIONS, AscendRule, QuantiseCall

_ROW_TILE, _BLOCK_TILE, _ITEMS_A_WARP = 2048, 16384, 1024


class _Input(NamedTuple):
    x: View
    live_rows: View | None
    smooth: View | None
    groups: View | None  # each row's row of `smooth`
    is_smoothed: tl.constexpr


class _Rule(NamedTuple):
    largest: float
    ceiling: float
    is_ascend: tl.constexpr
    fine_grained: tl.constexpr
    power_of_two: tl.constexpr


@triton.jit
def _load(
    given: _Input, a: Value, b: Value, rows: Value, columns: Value, live: Value, in_block: Value
) -> Value:
    x = load_float(at(given.x, a, b, rows, columns), live & in_block)
    if given.is_smoothed:
        group = 0 * rows
        if given.groups is not None:
            group = tl.load(at(given.groups, a, b, rows), live, 0)
        x *= load_float(at(given.smooth, 0, 0, group, columns), live & in_block)
    return x


@triton.jit
def _amax(x: Value, rule: _Rule, BY_ROW: tl.constexpr) -> Value:
    amax = tl.max(size_bits(x, rule.is_ascend), 1, keep_dims=True)
    if not BY_ROW:
        amax = tl.max(amax, 0, keep_dims=True)
    return amax


@triton.jit
def _scaling(amax_bits: Value, rule: _Rule) -> Value:
    """Return the scale, and what x is multiplied and then divided by."""
    amax = from_bits(amax_bits)
    if rule.is_ascend:
        scale = tl.minimum(divided(amax, rule.largest), tl.cast(rule.ceiling, tl.float32))
        factor, divisor = 1.0, scale
    else:
        # Huge blocks are shrunk first, so that no product overflows.
        factor = tl.where(amax > 2.0**100, 2.0**-32, 1.0)
        growth = tl.where(amax > 2.0**100, 2.0**32, 1.0)
        divisor = tl.maximum(amax * factor, 1e-10) * (7.0 if rule.fine_grained else 1.0)
        scale = quotient(divisor, tl.full([1, 1], 448.0, tl.float32))
        if rule.power_of_two:
            scale = up_to_power_of_two(tl.maximum(scale, 1e-10))
            divisor = scale
        else:
            factor *= 448.0
        scale = tl.where(amax_bits < INFINITY_BITS, scale * growth, float("nan"))
        factor = tl.where(amax_bits < INFINITY_BITS, factor, float("nan"))
    return scale, factor, divisor


@triton.jit
def _encoded(
    x: Value,
    factor: Value,
    divisor: Value,
    rule: _Rule,
    dtype: tl.constexpr,
    hifloat8_tables: Value,
) -> Value:
    x = (
        saturated_quotient(x, divisor, rule.largest)
        if rule.is_ascend
        else quotient(x * factor, divisor)
    )
    if hifloat8_tables is None:
        codes = to_codes(x, dtype)
    else:
        midpoints, rising = hifloat8_tables
        size, steps = tl.minimum(tl.abs(x), rule.largest), tl.zeros(x.shape, tl.int32)
        for level in tl.static_range(6, -1, -1):
            probe = steps + (1 << level) - 1
            steps += tl.where(
                tl.load(midpoints + probe, probe < 126, float("inf")) <= size, 1 << level, 0
            )
        codes = tl.load(rising + steps).to(tl.int32)
        codes = tl.where(x == x, tl.where((x < 0) & (codes != 0), codes + 0x80, codes), 0x80).to(
            dtype
        )
    return codes


@triton.jit
def _quantise(
    given: _Input,
    rule: _Rule,
    codes: View,
    scales: View,
    hifloat8_tables: Value,
    tensor_amax: Value,
    matrices: Value,
    all_rows: Value,
    height: Value,
    row_tiles: Value,
    scale_rows: Value,
    ALL_COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BY_ROW: tl.constexpr,
    FITS: tl.constexpr,
    ONLY_MEASURE: tl.constexpr,
) -> None:
    across: tl.constexpr = (ALL_COLUMNS + WIDTH - 1) // WIDTH
    column, tile, a, b = tl.program_id(0) % across, tl.program_id(0) // across, 0, 0
    if matrices is not None:
        tile, matrix = tile % restored(row_tiles), tile // restored(row_tiles)
        a, b = matrix // restored(matrices), matrix % restored(matrices)
    top, left = tile * restored(height), column * WIDTH
    tall, wide = tl.minimum(restored(height), restored(all_rows) - top), WIDTH
    if ALL_COLUMNS % WIDTH != 0:
        wide = tl.minimum(WIDTH, ALL_COLUMNS - left)
    live = tall
    if given.live_rows is not None:
        live = tl.minimum(tall, tl.maximum(tl.load(at(given.live_rows, b)), top) - top)
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]

    if FITS:
        x = _load(given, a, b, top + rows, left + columns, rows < live, columns < wide)
    if tensor_amax is not None and not ONLY_MEASURE:
        amax = tl.load(tensor_amax) + tl.zeros([ROWS, 1], tl.int32)
    elif FITS:
        amax = _amax(x, rule, BY_ROW)
    else:
        amax = tl.zeros([ROWS if BY_ROW else 1, 1], tl.int32)
        for i in range(0, tall, ROWS):
            for j in range(0, wide, COLUMNS):
                part = _load(
                    given,
                    a,
                    b,
                    top + i + rows,
                    left + j + columns,
                    i + rows < live,
                    j + columns < wide,
                )
                amax = tl.maximum(amax, _amax(part, rule, BY_ROW))
    if ONLY_MEASURE:
        tl.atomic_max(tensor_amax, tl.max(amax), sem="relaxed")
    else:
        scale, factor, divisor = _scaling(amax, rule)
        dtype: tl.constexpr = codes.base.dtype.element_ty
        if FITS:
            encoded = _encoded(x, factor, divisor, rule, dtype, hifloat8_tables)
            tl.store(
                at(codes, a, b, top + rows, left + columns),
                encoded,
                (rows < tall) & (columns < wide),
            )
        else:
            for i in range(0, tall, ROWS):
                for j in range(0, wide, COLUMNS):
                    some, across_some = top + i + rows, left + j + columns
                    part = _load(
                        given, a, b, some, across_some, i + rows < live, j + columns < wide
                    )
                    encoded = _encoded(part, factor, divisor, rule, dtype, hifloat8_tables)
                    tl.store(
                        at(codes, a, b, some, across_some),
                        encoded,
                        (i + rows < tall) & (j + columns < wide),
                    )

        if tensor_amax is not None:
            tl.store(scales.base, tl.max(scale), tl.program_id(0) == 0)
        elif BY_ROW:
            address = at(scales, a, b, top + rows, column)
            tl.store(address, tl.where(rows < live, scale, 0.0), top + rows < restored(scale_rows))
        else:
            tl.store(at(scales, a, b, tile, column), tl.max(scale))


def _unsupported_reason(call: QuantiseCall) -> str | None:
    return None if max(call.x.shape) < 1 << 30 else "it takes axes of under 2^30 items"


@kernel(
    *QUANTISING_OPS,
    supports=VENDOR_OPTIONS | {"fine_grained_range", "use_ue8m0"},
    unsupported_reason=_unsupported_reason,
)
def run(call: QuantiseCall) -> None:
    if call.x.numel() == 0:
        call.scales.zero_()
        return
    (outer, matrices, rows, columns), (height, width) = call.x.shape, call.block
    by_row = height == 1
    if by_row:
        tile_columns = min(padded(width, 16), _BLOCK_TILE)
        height = tile_rows = max(1, _ROW_TILE // tile_columns)
    else:
        tile_columns = min(padded(width, 16), 256)
        # A block cut down to a short matrix keeps the full tile, or each length would compile.
        tile_rows = min(128 if height == rows else padded(height), 128, _BLOCK_TILE // tile_columns)
    row_tiles = ceil_div(max(rows, call.scales.shape[2]), height)
    smooth, groups = None if call.smooth is None else call.smooth[None, None], call.groups()
    given = _Input(
        views.bulk_view(call.x),
        views.small_view(call.live_rows),
        views.bulk_view(smooth),
        views.small_view(groups),
        tl.constexpr(smooth is not None),
    )
    tables = hifloat8.tables(call.device)[1:] if call.codes.dtype == HIFLOAT8 else None
    tensor_amax = call.x.new_zeros(1, dtype=torch.int32) if call.per_tensor else None
    for only_measure in (True, False) if call.per_tensor else (False,):
        launch(
            _quantise,
            (outer * matrices * row_tiles * ceil_div(columns, width),),
            given,
            _rule_of(call),
            views.bulk_view(call.codes),
            views.small_view(call.scales),
            tables,
            tensor_amax,
            None if outer * matrices == 1 else unspecialised(matrices),
            *map(unspecialised, (rows, height, row_tiles, call.scales.shape[2])),
            columns,
            width,
            tile_rows,
            tile_columns,
            by_row,
            height <= tile_rows and width <= tile_columns,
            only_measure,
            num_warps=max(1, min(16, tile_rows * tile_columns // _ITEMS_A_WARP)),
            enable_fp_fusion=False,
        )


def _rule_of(call: QuantiseCall) -> _Rule:
    rule = call.rule
    if isinstance(rule, AscendRule):
        return _Rule(
            float(rule.largest_code), rule.ceiling, *map(tl.constexpr, (True, False, False))
        )
    return _Rule(448.0, 0.0, *map(tl.constexpr, (False, rule.fine_grained, rule.power_of_two)))
