"""block_dequant."""

import torch
from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops._core import op as library
from npu_ops._core.op import Run
from npu_ops.formats import quantised as codes
from npu_ops.ops.quantisation.calls import DequantiseCall
from npu_ops.ops.quantisation.inputs import (
    DTYPES,
    as_block_size,
    block_in,
    matrices,
    scale_shape,
)


def block_dequant(
    y: Tensor,
    scale: Tensor,
    *,
    row_block_size: int = 1,
    col_block_size: int = 128,
    dtype: torch.dtype = torch.float32,
    backend: str | None = None,
) -> Tensor:
    """Return each code times its block's scale, computed in float32 and rounded to `dtype`.

    Args:
        y: [..., M, N] in int8, float8_e4m3fn or float8_e5m2; uint8 is read as hifloat8.
        scale: [..., ceil(M / rows), ceil(N / columns)] in any float dtype.
        row_block_size, col_block_size: A block's shape.
        dtype: bfloat16, float16 or float32.
        backend: Forces a back end.

    Raises:
        ParametersInvalid: For a bad argument.
        BackendUnavailable: If a forced back end cannot serve the call.
    """
    checks.check_dtype("dtype", dtype, DTYPES)
    x: Tensor = _op(
        checks.as_tensor("y", y),
        checks.as_tensor("scale", scale),
        as_block_size("row_block_size", row_block_size),
        as_block_size("col_block_size", col_block_size),
        dtype,
        dispatch.as_backend_name(backend),
    )
    return x


def _dequant(
    run: Run,
    y: Tensor,
    scale: Tensor,
    rows: int,
    columns: int,
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    checks.check_least_rank("y", y, 2, "[..., M, N]")
    checks.check_kind("y", y, codes.FORMATS, y.device)
    rows, columns = as_block_size("row_block_size", rows), as_block_size("col_block_size", columns)
    checks.check_tensor(
        "scale", scale, scale_shape(y, rows, columns), checks.FLOAT_DTYPES, y.device
    )
    checks.check_dtype("dtype", dtype, DTYPES)
    x = y.new_empty(y.shape, dtype=dtype)
    call = DequantiseCall(matrices(y), matrices(scale), matrices(x), block_in(y, rows, columns))
    run("block_dequant", call, backend)
    return x


_op = library.register(
    "block_dequant",
    "Tensor y, Tensor scale, int row_block_size, int col_block_size, ScalarType dtype, "
    "str? backend=None",
    "Tensor",
    _dequant,
)
