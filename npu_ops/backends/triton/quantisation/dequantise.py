"""block_dequant. A program takes one tile of a matrix."""

import triton
import triton.language as tl

from npu_ops.backends.interface import kernel, upcast_fp8
from npu_ops.backends.triton import views
from npu_ops.backends.triton.launch_cache import launch
from npu_ops.backends.triton.numbers import load_float, store_float
from npu_ops.backends.triton.views import Value, View, at, ceil_div, padded, restored, unspecialised
from npu_ops.formats import hifloat8
from npu_ops.formats.quantised import HIFLOAT8
from npu_ops.ops.quantisation.calls import DequantiseCall

_TILE, _TILE_COLUMNS = 4096, 128


@triton.jit
def _dequantise(
    codes: View,
    scales: View,
    out: View,
    hifloat8_values: Value,
    matrices: Value,
    rows: Value,
    columns: Value,
    height: Value,
    width: Value,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ONE_BLOCK_WIDE: tl.constexpr,
) -> None:
    across, down = tl.cdiv(columns, COLUMNS), tl.cdiv(restored(rows), ROWS)
    left, tile = (tl.program_id(0) % across).to(tl.int64) * COLUMNS, tl.program_id(0) // across
    a, b = tile // down // restored(matrices), tile // down % restored(matrices)
    row = (tile % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = left + tl.arange(0, COLUMNS)[None, :]
    mask = (row < restored(rows)) & (column < columns)
    if hifloat8_values is None:
        values = load_float(at(codes, a, b, row, column), mask)
    else:
        values = tl.load(
            hifloat8_values + tl.load(at(codes, a, b, row, column), mask, 0).to(tl.int32)
        )
    if ONE_BLOCK_WIDE:
        scale = load_float(
            at(scales, a, b, row // restored(height), left // width), row < restored(rows)
        )
    else:
        scale = load_float(at(scales, a, b, row // restored(height), column // width), mask)
    store_float(at(out, a, b, row, column), values * scale, mask)


@kernel("block_dequant", supports={"row_block_size", "col_block_size", "dtype"})
def run(call: DequantiseCall) -> None:
    if call.codes.numel() == 0:
        return
    (outer, matrices, rows, columns), (height, width) = call.codes.shape, call.block
    tile_columns = min(padded(columns, 16), _TILE_COLUMNS)
    tile_rows = _TILE // tile_columns
    launch(
        _dequantise,
        (outer * matrices * ceil_div(rows, tile_rows) * ceil_div(columns, tile_columns),),
        views.bulk_view(call.codes),
        views.small_view(upcast_fp8(call.scales)),
        views.bulk_view(call.out),
        hifloat8.tables(call.device).values if call.codes.dtype == HIFLOAT8 else None,
        unspecialised(matrices),
        unspecialised(rows),
        columns,
        unspecialised(height),
        width,
        tile_rows,
        tile_columns,
        width % tile_columns == 0 or width == columns,
    )
