"""RMSNorm, alone, after a residual sum, and before a quantisation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.compat.device.operators.arguments import (
    BFLOAT16,
    FLOAT32,
    FLOATS,
    FP8,
    HALVES,
    INT8,
    INT32,
    absent,
    as_dtype,
    chip_name,
    expect,
    expect_optional,
    not_emulated,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import (
    quantised_rows,
    rms_norm,
    saturated,
    unwritten,
)
from npu_ops.compat.device.operators.declaration import A2_A3, operator


def _check(name: str, x: Tensor, gamma: Tensor) -> None:
    one_of(name, x.dtype, FLOATS)
    checks.check_size(name, x.ndim, 1, 8, "dimensions")
    checks.check_size("gamma", gamma.ndim, 1, x.ndim, "dimensions")


@operator(
    "npu::npu_rms_norm(Tensor input, Tensor gamma, float epsilon=1e-06) -> (Tensor, Tensor)",
    modes="It normalises over gamma's axes, and also returns the reciprocal root.",
    source="op-plugin's page.",
)
def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    _check("input", input, gamma)
    expect("gamma", gamma, input.shape[-gamma.ndim :], dict.fromkeys((input.dtype, *FLOAT32)))
    y, rstd = rms_norm(input, gamma, epsilon)
    return y.to(input.dtype).contiguous(), rstd.contiguous()


@operator(
    """npu::npu_add_rms_norm(Tensor x1, Tensor x2, Tensor gamma, float epsilon=1e-06)
    -> (Tensor, Tensor, Tensor)""",
    modes="It returns the normalised sum, the reciprocal root and the sum.",
    source="op-plugin's page.",
)
@operator(
    """_C_ascend::npu_add_rms_norm_bias(Tensor x1, Tensor x2, Tensor gamma, Tensor? beta=None,
    float epsilon=1e-6) -> (Tensor y, Tensor rstd, Tensor x)""",
    chips=A2_A3,
    modes="It is `npu_add_rms_norm`, with `beta` added to the first result.",
    source="vllm-ascend's binding and its callers.",
)
def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float, beta: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    y, rstd, total = _add_and_norm(x1, x2, gamma, epsilon, beta)
    return y.to(x1.dtype), rstd, total


def _add_and_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float, beta: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    _check("x1", x1, gamma)
    expect("x2", x2, x1.shape, (x1.dtype,))
    expect("gamma", gamma, x1.shape[-gamma.ndim :], (x1.dtype,))
    expect_optional("beta", beta, gamma.shape, (x1.dtype,))
    total = (x1 + x2).contiguous()
    y, rstd = rms_norm(total, gamma, epsilon)
    return y if beta is None else y + beta, rstd, total


@operator(
    """npu::npu_add_rms_norm_quant(Tensor x1, Tensor x2, Tensor gamma, Tensor scales1,
    Tensor? zero_points1, Tensor? beta=None, Tensor? scales2=None, Tensor? zero_points2=None, *,
    int axis=-1, float epsilon=1e-06, bool div_mode=True, int? dst_type=None)
    -> (Tensor, Tensor, Tensor)""",
    modes="It returns the normalised sum as static int8, by one or two scales, and the sum.",
    missing="A5's other result types.",
    source="op-plugin's page, binding and tests.",
)
def npu_add_rms_norm_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    scales1: Tensor,
    zero_points1: Tensor | None,
    beta: Tensor | None,
    scales2: Tensor | None,
    zero_points2: Tensor | None,
    axis: int,
    epsilon: float,
    div_mode: bool,
    dst_type: int | None,
) -> tuple[Tensor, ...]:
    one_of("axis", axis, (-1,))
    _expect_to_int8("dst_type", dst_type, x1)
    y, _, total = _add_and_norm(x1, x2, gamma, epsilon, beta)
    factors: tuple[torch.dtype, ...] = BFLOAT16 if x1.dtype == torch.bfloat16 else FLOAT32
    offsets: tuple[torch.dtype, ...] = BFLOAT16 if x1.dtype == torch.bfloat16 else INT32
    if chip_name() == "A5":
        factors, offsets = FLOATS, (*FLOATS, *INT32)
        scales2 = torch.ones_like(scales1) if scales2 is None else scales2  # it always writes both
    codes = []
    for i, (scales, zero_points) in enumerate(
        [(scales1, zero_points1), (scales2, zero_points2)], 1
    ):
        expect_optional(f"scales{i}", scales, gamma.shape, factors)
        expect_optional(f"zero_points{i}", zero_points, gamma.shape, offsets)
        if scales is None:
            codes.append(unwritten(y, y.shape, torch.int8))
        else:
            scaled = y / scales if div_mode else y * scales
            codes.append(saturated(scaled if zero_points is None else scaled + zero_points))
    return *codes, total


@operator(
    """npu::npu_add_rms_norm_dynamic_quant(Tensor x1, Tensor x2, Tensor gamma, *,
    Tensor? smooth_scale1=None, Tensor? smooth_scale2=None, Tensor? beta=None, float epsilon=1e-6,
    bool[2]? output_mask=None, int? y_dtype=None) -> (Tensor, Tensor, Tensor, Tensor, Tensor)""",
    modes="It returns the normalised sum as dynamic int8, in one or two ways, and the sum.",
    missing="int4, and A5's other result types.",
    source="op-plugin's page and binding.",
)
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    smooth_scale1: Tensor | None,
    smooth_scale2: Tensor | None,
    beta: Tensor | None,
    epsilon: float,
    output_mask: Sequence[bool] | None,
    y_dtype: int | None,
) -> tuple[Tensor, ...]:
    if y_dtype in (16, 285):
        not_emulated("y_dtype of int4")
    _expect_to_int8("y_dtype", y_dtype, x1)
    checks.check_least_rank("x1", x1, 2, "[..., H]")
    checks.check_rank("gamma", gamma, 1, "[H]")
    smooths = smooth_scale1, smooth_scale2
    mask = output_mask or (True, smooth_scale1 is not None and smooth_scale2 is not None)
    if not any(mask):
        checks.refuse("output_mask", "at least one True", list(mask))
    y, _, total = _add_and_norm(x1, x2, gamma, epsilon, beta)
    pairs = []
    for i, (wanted, smooth) in enumerate(zip(mask, smooths, strict=True), 1):
        expect_optional(f"smooth_scale{i}", smooth, gamma.shape, (x1.dtype,))
        if wanted:
            pairs.append(quantised_rows(y if smooth is None else y * smooth))
        else:
            absent("since its result is not asked for", **{f"smooth_scale{i}": smooth})
            pairs.append((unwritten(y, (), torch.int8), unwritten(y, (), torch.float32)))
    return pairs[0][0], pairs[1][0], total, pairs[0][1], pairs[1][1]


@operator(
    """_C_ascend::npu_rms_norm_dynamic_quant(Tensor x, Tensor gamma, Tensor? smooth_scale=None,
    Tensor? beta=None, float epsilon=1e-6) -> (Tensor y_out, Tensor scale_out)""",
    chips=A2_A3,
    modes="It returns the normalised input as dynamic int8, with a scale for each row.",
    source="vllm-ascend's binding and caller.",
)
@operator(
    """custom::npu_rms_norm_dynamic_quant(Tensor x, Tensor gamma, *, Tensor? smooth_scale=None,
    Tensor? beta=None, float epsilon=1e-6) -> (Tensor, Tensor)""",
    chips=A2_A3,
    modes="It is the `_C_ascend` operator.",
    source="cann-recipes-infer's binding.",
)
def npu_rms_norm_dynamic_quant(
    x: Tensor, gamma: Tensor, smooth_scale: Tensor | None, beta: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    one_of("x", x.dtype, HALVES)
    checks.check_least_rank("x", x, 2, "[..., H]")
    checks.check_above("epsilon", epsilon, 0)
    expect("gamma", gamma, x.shape[-1:], (x.dtype,))
    expect_optional("smooth_scale", smooth_scale, gamma.shape, (x.dtype,))
    expect_optional("beta", beta, gamma.shape, (x.dtype,))
    y, _ = rms_norm(x, gamma, epsilon)
    y = y if beta is None else y + beta
    return quantised_rows(y if smooth_scale is None else y * smooth_scale)


def _expect_to_int8(name: str, number: int | None, x1: Tensor) -> None:
    dtype = torch.int8 if number is None else as_dtype(name, number)
    if chip_name() == "A5" and dtype in FP8:
        not_emulated(f"{name}={dtype}")
    one_of(name, dtype, INT8)
    one_of("x1", x1.dtype, FLOATS if chip_name() == "A5" else HALVES)
