"""All six quantising ops. A program takes one block, or a column of one-row blocks."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from npu_ops.backends.calls.quantise import AscendRule, QuantiseCall
from npu_ops.backends.reference import hifloat8
from npu_ops.backends.triton.numbers import (
    INFINITY_BITS,
    divided,
    from_bits,
    load_float,
    size_bits,
    to_codes,
    up_to_power_of_two,
)
from npu_ops.backends.triton.views import (
    Value,
    View,
    aligned,
    at,
    ceil_div,
    loose,
    padded,
    plain,
    varying,
)
from npu_ops.codes import HIFLOAT8

ROW_TILE, BLOCK_TILE, ITEMS_A_WARP = 4096, 16384, 1024


class _Input(NamedTuple):
    x: View
    live_rows: View | None
    smooth: View | None
    group_ends: View | None
    groups: int
    matrices: int  # B
    rows: int
    columns: int


class _Rule(NamedTuple):
    largest: float
    ceiling: float
    is_ascend: tl.constexpr
    fine_grained: tl.constexpr
    power_of_two: tl.constexpr


@triton.jit
def _load(
    given: _Input, a: Value, b: Value, rows: Value, columns: Value, bottom: Value, right: Value
) -> Value:
    mask = (rows < bottom) & (columns < right)
    x = load_float(at(given.x, a, b, rows, columns), mask)
    if given.smooth is not None:
        group = tl.zeros_like(rows)
        if given.group_ends is not None:
            flat = (a * plain(given.matrices) + b) * plain(given.rows) + rows
            left = plain(given.groups)
            while left > 1:
                group += tl.where(
                    tl.load(at(given.group_ends, group + left // 2 - 1)) <= flat, left // 2, 0
                )
                left -= left // 2
        x *= load_float(at(given.smooth, group, 0, 0, 0) + columns * given.smooth.strides[1], mask)
    return x


@triton.jit
def _peak(x: Value, rule: _Rule, BY_ROW: tl.constexpr) -> Value:
    peak = tl.max(size_bits(x, rule.is_ascend), 1, keep_dims=True)
    if not BY_ROW:
        peak = tl.max(peak, 0, keep_dims=True)
    return peak


@triton.jit
def _scaling(peak_bits: Value, rule: _Rule) -> Value:
    """Return the scale, and what x is multiplied and then divided by."""
    peak = from_bits(peak_bits)
    if rule.is_ascend:
        scale = tl.minimum(divided(peak, rule.largest), tl.cast(rule.ceiling, tl.float32))
        factor, divisor = 1.0, tl.where(scale == 0, 1.0, scale)
    else:
        # Huge blocks are shrunk first, so that no product overflows.
        factor, growth = (
            tl.where(peak > 2.0**100, 2.0**-32, 1.0),
            tl.where(peak > 2.0**100, 2.0**32, 1.0),
        )
        divisor = tl.maximum(peak * factor, 1e-10) * (7.0 if rule.fine_grained else 1.0)
        scale = divided(divisor, 448.0)
        if rule.power_of_two:
            scale = up_to_power_of_two(tl.maximum(scale, 1e-10))
            divisor = scale
        else:
            factor *= 448.0
        scale = tl.where(peak_bits < INFINITY_BITS, scale * growth, float("nan"))
        factor = tl.where(peak_bits < INFINITY_BITS, factor, float("nan"))
    return scale, factor, divisor


@triton.jit
def _encoded(x: Value, rule: _Rule, dtype: tl.constexpr, tables: Value) -> Value:
    if tables is None:
        codes = to_codes(x, rule.largest, dtype)
    else:
        midpoints, rising = tables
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
    tensor_peak: Value,
    height: Value,
    width: Value,
    row_tiles: Value,
    scale_rows: Value,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BY_ROW: tl.constexpr,
    FITS: tl.constexpr,
    ONLY_MEASURE: tl.constexpr,
) -> None:
    across = tl.cdiv(given.columns, width)
    column, tile = tl.program_id(0) % across, tl.program_id(0) // across
    tile, matrix = tile % plain(row_tiles), tile // plain(row_tiles)
    a, b = (matrix // plain(given.matrices)).to(tl.int64), matrix % plain(given.matrices)
    top, left = tile.to(tl.int64) * plain(height), column.to(tl.int64) * width
    bottom, right = (
        tl.minimum(top + plain(height), plain(given.rows)),
        tl.minimum(left + width, given.columns),
    )
    live = bottom
    if given.live_rows is not None:
        live = tl.minimum(bottom, tl.load(at(given.live_rows, b)))
    rows, columns = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]

    if FITS:
        x = _load(given, a, b, top + rows, left + columns, live, right)
    if tensor_peak is not None and not ONLY_MEASURE:
        peak = tl.load(tensor_peak) + tl.zeros([ROWS, 1], tl.int32)
    elif FITS:
        peak = _peak(x, rule, BY_ROW)
    else:
        peak = tl.zeros([ROWS if BY_ROW else 1, 1], tl.int32)
        for i in range(top, bottom, ROWS):
            for j in range(left, right, COLUMNS):
                peak = tl.maximum(
                    peak,
                    _peak(_load(given, a, b, i + rows, j + columns, live, right), rule, BY_ROW),
                )
    if ONLY_MEASURE:
        tl.atomic_max(tensor_peak, tl.max(peak), sem="relaxed")
    else:
        scale, factor, divisor = _scaling(peak, rule)
        if tensor_peak is not None:
            tl.store(scales.base, tl.max(scale), tl.program_id(0) == 0)
        elif BY_ROW:
            address = at(scales, a, b, top + rows, column)
            tl.store(
                address, tl.where(top + rows < live, scale, 0.0), top + rows < plain(scale_rows)
            )
        else:
            tl.store(at(scales, a, b, tile, column), tl.max(scale))

        dtype: tl.constexpr = codes.base.dtype.element_ty
        if FITS:
            mask = (top + rows < bottom) & (left + columns < right)
            encoded = _encoded(divided(x * factor, divisor), rule, dtype, hifloat8_tables)
            tl.store(at(codes, a, b, top + rows, left + columns), encoded, mask)
        else:
            for i in range(top, bottom, ROWS):
                for j in range(left, right, COLUMNS):
                    part = _load(given, a, b, i + rows, j + columns, live, right)
                    encoded = _encoded(
                        divided(part * factor, divisor), rule, dtype, hifloat8_tables
                    )
                    tl.store(
                        at(codes, a, b, i + rows, j + columns),
                        encoded,
                        (i + rows < bottom) & (j + columns < right),
                    )


def run(call: QuantiseCall) -> None:
    if call.x.numel() == 0:
        call.scales.zero_()
        return
    (outer, matrices, rows, columns), (height, width) = call.x.shape, call.block
    by_row = height == 1
    if by_row:
        tile_columns = min(padded(width, 16), BLOCK_TILE)
        height = tile_rows = max(1, ROW_TILE // tile_columns)
    else:
        tile_columns = min(padded(width, 16), 256)
        # A block cut down to a short matrix keeps the full tile, or each length would compile.
        tile_rows = min(128 if height == rows else padded(height), 128, BLOCK_TILE // tile_columns)
    row_tiles = ceil_div(max(rows, call.scales.shape[2]), height)
    given = _Input(
        aligned(call.x),
        loose(call.live_rows),
        aligned(call.smooth),
        loose(call.group_ends),
        varying(0 if call.group_ends is None else len(call.group_ends)),
        varying(matrices),
        varying(rows),
        columns,
    )
    tables = hifloat8.tables(call.device)[1:] if call.codes.dtype == HIFLOAT8 else None
    tensor_peak = call.x.new_zeros(1, dtype=torch.int32) if call.per_tensor else None
    for only_measure in (True, False) if call.per_tensor else (False,):
        _quantise[(outer * matrices * row_tiles * ceil_div(columns, width),)](
            given,
            _rule_of(call),
            aligned(call.codes),
            loose(call.scales),
            tables,
            tensor_peak,
            varying(height),
            width,
            varying(row_tiles),
            varying(call.scales.shape[2]),
            tile_rows,
            tile_columns,
            by_row,
            height <= tile_rows and width <= tile_columns,
            only_measure,
            num_warps=max(1, min(16, tile_rows * tile_columns // ITEMS_A_WARP)),
            enable_fp_fusion=False,
        )


def _rule_of(call: QuantiseCall) -> _Rule:
    rule = call.rule
    if isinstance(rule, AscendRule):
        return _Rule(
            float(rule.largest_code), rule.ceiling, *map(tl.constexpr, (True, False, False))
        )
    return _Rule(448.0, 0.0, *map(tl.constexpr, (False, rule.fine_grained, rule.power_of_two)))
