"""npu_dynamic_quant."""

import torch
from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops._core import op as library
from npu_ops._core.checks import Integers
from npu_ops._core.op import Run
from npu_ops.formats import quantised as codes
from npu_ops.ops.quantisation.calls import AscendRule, QuantiseCall
from npu_ops.ops.quantisation.inputs import (
    DTYPES,
    Pair,
    block_in,
    matrices,
    outputs,
)

_QUANT_MODES = ("pertoken", "pertensor")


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
    results: Pair = _op(
        checks.as_tensor("input", input),
        checks.as_optional_tensor("smooth_scales", smooth_scales),
        checks.as_integers("group_index", group_index, input),
        codes.as_number(torch.int8 if dst_type is None else dst_type),
        checks.as_choice("quant_mode", quant_mode, _QUANT_MODES),
        checks.as_real("dst_type_max", dst_type_max),
        dispatch.as_backend_name(backend),
    )
    return results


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
        AscendRule(codes.largest_code(dtype, dst_type_max)),
        per_tensor=per_tensor,
        smooth=smooth,
        group_ends=group_ends,
    )
    y, scale = library.filled(run("npu_dynamic_quant", call, backend), y, scale)
    return y, scale


_op = library.register(
    "npu_dynamic_quant",
    "Tensor input, Tensor? smooth_scales=None, Tensor? group_index=None, int dst_type=1, "
    'str quant_mode="pertoken", float dst_type_max=0.0, str? backend=None',
    "(Tensor, Tensor)",
    _dynamic_quant,
)
