"""npu_dynamic_block_quant, npu_dynamic_quant and block_dequant."""

import torch
from torch import Tensor

from npu_ops import checks, codes, dispatch
from npu_ops.backends.calls import AscendRule, DequantiseCall, QuantiseCall
from npu_ops.checks import Integers
from npu_ops.ops import library
from npu_ops.ops.library import Run
from npu_ops.ops.quant_inputs import (
    DTYPES,
    Pair,
    as_block_size,
    block_in,
    matrices,
    outputs,
    scale_shape,
)

_ROUND_MODES = ("rint", "round")
_QUANT_MODES = ("pertoken", "pertensor")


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
    results: Pair = _block_quant_op(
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


def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Integers | None = None,
    dst_type: torch.dtype | int | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
    backend: str | None = None,
) -> Pair:
    """Quantise input * smooth_scales with one scale a row, or one in all, as torch_npu does.

    The arithmetic is that of `npu_dynamic_block_quant`.

    Args:
        input: [..., M, N] in bfloat16, float16 or float32.
        smooth_scales: [N]; with `group_index`, [groups, N].
        group_index: [groups]: where each group's rows end, counted over all leading dimensions.
        dst_type, dst_type_max: As in `npu_dynamic_block_quant`. None is int8.
        quant_mode: "pertoken" or "pertensor".
        backend: Forces a back end.

    Returns:
        y, shaped like the input, and float32 scales [..., M]; per tensor, [1].

    Raises:
        ParametersInvalid: For a bad argument.
        BackendUnavailable: If a forced back end cannot serve the call.
    """
    results: Pair = _dynamic_quant_op(
        checks.as_tensor("input", input),
        checks.as_optional_tensor("smooth_scales", smooth_scales),
        checks.as_integers("group_index", group_index, input),
        codes.as_number(torch.int8 if dst_type is None else dst_type),
        checks.as_choice("quant_mode", quant_mode, _QUANT_MODES),
        checks.as_real("dst_type_max", dst_type_max),
        dispatch.as_backend_name(backend),
    )
    return results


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
    x: Tensor = _dequant_op(
        checks.as_tensor("y", y),
        checks.as_tensor("scale", scale),
        as_block_size("row_block_size", row_block_size),
        as_block_size("col_block_size", col_block_size),
        dtype,
        dispatch.as_backend_name(backend),
    )
    return x


def _largest_code(dtype: torch.dtype, dst_type_max: float) -> float:
    format = codes.FORMATS[dtype]
    if dst_type_max == 0:
        return format.largest
    if dtype != codes.HIFLOAT8:
        checks.refuse("dst_type_max", f"0, since dst_type is {format.name}", dst_type_max)
    if not 1 <= dst_type_max <= format.largest:
        checks.refuse("dst_type_max", f"0, or 1 to {format.largest:g}", dst_type_max)
    return dst_type_max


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

    rule = AscendRule(_largest_code(dtype, dst_type_max), min_scale)
    y, scale = outputs(x, (None, None), dtype, scale_shape(x, rows, columns))
    call = QuantiseCall(matrices(x), matrices(y), matrices(scale), block_in(x, rows, columns), rule)
    run("npu_dynamic_block_quant", call, backend)
    return y, scale


def _dynamic_quant(
    run: Run,
    x: Tensor,
    smooth: Tensor | None,
    group_ends: Tensor | None,
    dst_type: int,
    quant_mode: str,
    dst_type_max: float,
    backend: str | None,
) -> Pair:
    checks.check_least_rank("input", x, 2, "[..., M, N]")
    checks.check_kind("input", x, DTYPES, x.device)
    width = x.shape[-1]
    if group_ends is None:
        checks.check_tensor("smooth_scales", smooth, (width,), checks.WIDE_FLOAT_DTYPES, x.device)
        smooth = None if smooth is None else smooth[None]
    else:
        if group_ends.ndim != 1 or group_ends.shape[0] == 0:
            checks.refuse("group_index", "shape [groups], not empty", list(group_ends.shape))
        checks.check_kind("group_index", group_ends, checks.INDEX_DTYPES, x.device)
        shape = (group_ends.shape[0], width)
        if smooth is None:
            checks.refuse("smooth_scales", f"shape {list(shape)}, since group_index is given", None)
        checks.check_tensor("smooth_scales", smooth, shape, checks.WIDE_FLOAT_DTYPES, x.device)
    per_tensor = checks.as_choice("quant_mode", quant_mode, _QUANT_MODES) == "pertensor"
    dtype = codes.stored_dtype(dst_type)

    y, scale = outputs(x, (None, None), dtype, (1,) if per_tensor else tuple(x.shape[:-1]))
    call = QuantiseCall(
        matrices(x),
        matrices(y),
        matrices(scale[..., None]),
        block_in(x, 1, width),
        AscendRule(_largest_code(dtype, dst_type_max)),
        per_tensor=per_tensor,
        smooth=smooth,
        group_ends=group_ends,
    )
    run("npu_dynamic_quant", call, backend)
    return y, scale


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


_block_quant_op = library.register(
    "npu_dynamic_block_quant",
    'Tensor x, float min_scale=0.0, str round_mode="rint", int dst_type=1, int row_block_size=1, '
    "int col_block_size=128, float dst_type_max=0.0, str? backend=None",
    "(Tensor, Tensor)",
    _block_quant,
)
_dynamic_quant_op = library.register(
    "npu_dynamic_quant",
    "Tensor input, Tensor? smooth_scales=None, Tensor? group_index=None, int dst_type=1, "
    'str quant_mode="pertoken", float dst_type_max=0.0, str? backend=None',
    "(Tensor, Tensor)",
    _dynamic_quant,
)
_dequant_op = library.register(
    "block_dequant",
    "Tensor y, Tensor scale, int row_block_size, int col_block_size, ScalarType dtype, "
    "str? backend=None",
    "Tensor",
    _dequant,
)
