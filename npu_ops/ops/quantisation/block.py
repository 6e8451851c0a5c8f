"""npu_dynamic_block_quant."""

import torch
from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops._core import op as library
from npu_ops._core.op import Run
from npu_ops.formats import quantised as codes
from npu_ops.ops.quantisation.calls import AscendRule, QuantiseCall
from npu_ops.ops.quantisation.inputs import (
    DTYPES,
    Pair,
    as_block_size,
    block_in,
    matrices,
    outputs,
    scale_shape,
)

_ROUND_MODES = ("rint", "round")


def npu_dynamic_block_quant(
    x: Tensor,
    *,
    min_scale: float = 0.0,
    round_mode: str = "rint",
    dst_type: torch.dtype | int = 1,
    row_block_size: int = 1,
    col_block_size: int = 128,
    dst_type_max: float = 0.0,
    backend: str | None = None,
) -> Pair:
    """Quantise each block of a matrix with a scale of its own. The signature is torch_npu's.

    scale = amax / QMAX and y = round(x / scale), saturating, so x is about y * scale. NaN and
    infinity are left out of amax.

    Args:
        x: [M, N] or [B, M, N] in bfloat16, float16 or float32.
        min_scale: If above 0, scales are at most 1 / min_scale: a ceiling, despite the name.
        round_mode: "rint" (ties to even); for hifloat8, "round" (ties away from zero).
        dst_type: int8, float8_e4m3fn or float8_e5m2, as a dtype or torch_npu's number; or 290 for
            hifloat8, which is stored as uint8.
        row_block_size, col_block_size: A block's shape. Blocks at the edges may be smaller.
        dst_type_max: For hifloat8, QMAX if above 0.
        backend: Forces a back end.

    Returns:
        y, shaped like x, and float32 scales [(B,) ceil(M / rows), ceil(N / columns)].

    Raises:
        ParametersInvalid: For a bad argument.
        BackendUnavailable: If a forced back end cannot serve the call.
    """
    results: Pair = _op(
        checks.as_tensor("x", x),
        checks.as_real("min_scale", min_scale),
        checks.as_choice("round_mode", round_mode, _ROUND_MODES),
        codes.as_number(dst_type),
        as_block_size("row_block_size", row_block_size),
        as_block_size("col_block_size", col_block_size),
        checks.as_real("dst_type_max", dst_type_max),
        dispatch.as_backend_name(backend),
    )
    return results


def _block_quant(
    run: Run,
    x: Tensor,
    min_scale: float,
    round_mode: str,
    dst_type: int,
    rows: int,
    columns: int,
    dst_type_max: float,
    backend: str | None,
) -> Pair:
    if x.ndim not in (2, 3):
        checks.refuse("x", "2 or 3 dimensions [(B,) M, N]", f"shape {list(x.shape)}")
    checks.check_kind("x", x, DTYPES, x.device)
    rows, columns = as_block_size("row_block_size", rows), as_block_size("col_block_size", columns)
    dtype = codes.stored_dtype(dst_type)
    format = codes.FORMATS[dtype]
    if round_mode.lower() != format.round_mode:
        expected = f"'{format.round_mode}', since dst_type is {format.name}"
        checks.refuse("round_mode", expected, repr(round_mode))
    if not 0 <= min_scale <= torch.finfo(torch.float32).max:
        checks.refuse("min_scale", "a finite float32 of 0 or more", min_scale)

    rule = AscendRule(codes.largest_code(dtype, dst_type_max), min_scale)
    y, scale = outputs(x, (None, None), dtype, scale_shape(x, rows, columns))
    call = QuantiseCall(matrices(x), matrices(y), matrices(scale), block_in(x, rows, columns), rule)
    y, scale = library.filled(run("npu_dynamic_block_quant", call, backend), y, scale)
    return y, scale


_op = library.register(
    "npu_dynamic_block_quant",
    'Tensor x, float min_scale=0.0, str round_mode="rint", int dst_type=1, int row_block_size=1, '
    "int col_block_size=128, float dst_type_max=0.0, str? backend=None",
    "(Tensor, Tensor)",
    _block_quant,
)
