"""SwiGLU, alone and between a dequantisation and a quantisation."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.compat.device.operators import groups
from npu_ops.compat.device.operators.arguments import (
    BFLOAT16,
    FLOAT32,
    FLOATS,
    HALVES,
    INT32,
    absent,
    as_dtype,
    chip_name,
    expect,
    multiple_of,
    not_emulated,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import (
    clipped_rows,
    dequantised,
    glu,
    quantised_rows,
    saturated,
    unwritten,
)
from npu_ops.compat.device.operators.declaration import A2_A3, operator

_PLAIN, _CLAMPED_PAIRS, _CLAMPED_HALVES = 0, 1, 2


@operator(
    "npu::npu_swiglu(Tensor input, int dim=-1) -> Tensor",
    modes="It multiplies the SiLU of the first half by the second half, along any axis.",
    source="op-plugin's page.",
)
def npu_swiglu(input: Tensor, dim: int) -> Tensor:
    one_of("input", input.dtype, FLOATS)
    checks.check_between("dim", dim, -input.ndim, input.ndim - 1)
    multiple_of("input's size along dim", input.shape[dim], 2)
    gate, linear = input.chunk(2, dim)
    return glu(gate, linear).to(input.dtype).contiguous()


@operator(
    """npu::npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None,
    Tensor? activation_scale=None, Tensor? bias=None, Tensor? quant_scale=None,
    Tensor? quant_offset=None, Tensor? group_index=None, bool activate_left=False, int quant_mode=0,
    int? dst_type=None, int? round_mode=None, int? activate_dim=None, int swiglu_mode=0,
    float clamp_limit=7.0, float glu_alpha=1.702, float glu_bias=1.0) -> (Tensor, Tensor)""",
    modes="""Static and dynamic int8, with or without groups, in SwiGLU modes 0 to 2. Rows past the
    last group get a NaN scale.""",
    missing="A5's other result types, rounding modes and axes, and SwiGLU mode 3.",
    source="op-plugin's page and tests, and CANN's page.",
)
def npu_dequant_swiglu_quant(
    x: Tensor,
    weight_scale: Tensor | None,
    activation_scale: Tensor | None,
    bias: Tensor | None,
    quant_scale: Tensor | None,
    quant_offset: Tensor | None,
    group_index: Tensor | None,
    activate_left: bool,
    quant_mode: int,
    swiglu_mode: int,
    clamp_limit: float,
    glu_alpha: float,
    glu_bias: float,
    dst_type: int | None = None,
    round_mode: int | None = None,
    activate_dim: int | None = None,
) -> tuple[Tensor, Tensor]:
    one_of("x", x.dtype, (torch.int32, *HALVES))
    checks.check_size("x", x.ndim, 2, 8, "dimensions")
    for name, value, emulated in (
        ("dst_type", dst_type and as_dtype("dst_type", dst_type), (None, torch.int8)),
        ("round_mode", round_mode, (None, 0)),
        ("activate_dim", activate_dim, (None, -1, x.ndim - 1)),
    ):
        if value not in emulated and chip_name() == "A5":
            not_emulated(f"{name}={value}")
        one_of(name, value, emulated)
    if swiglu_mode == 3:
        not_emulated("swiglu_mode=3")
    one_of("swiglu_mode", swiglu_mode, (_PLAIN, _CLAMPED_PAIRS, _CLAMPED_HALVES))
    one_of("quant_mode", quant_mode, (0, 1))
    width, rows = x.shape[-1], x.flatten(0, -2)
    multiple_of("x's channels", width, 2 if group_index is None or chip_name() == "A5" else 64)
    count = 1 if group_index is None else group_index.numel()

    if x.dtype != torch.int32:
        absent("since x is not int32", activation_scale=activation_scale, bias=bias)
    elif activation_scale is not None:
        shape = (*x.shape[:-1], 1)[: max(activation_scale.ndim, x.ndim - 1)]
        activation_scale = expect("activation_scale", activation_scale, shape, FLOAT32).flatten()
    if x.dtype == torch.int32:
        checks.as_tensor("weight_scale", weight_scale)
    weight_scale = _by_group("weight_scale", weight_scale, count, (width,), FLOAT32)
    bias = _by_group("bias", bias, count, (width,), (*INT32, *FLOATS))
    if quant_mode == 0:
        checks.as_tensor("quant_scale", quant_scale)
    quant_scale = _by_group("quant_scale", quant_scale, count, (width // 2, 1), FLOATS)
    quant_offset = _by_group("quant_offset", quant_offset, count, (width // 2, 1), FLOATS)

    def quantise(group: int, run: slice) -> tuple[Tensor, Tensor]:
        y = rows[run]
        if x.dtype == torch.int32 and weight_scale is not None:
            factor = None if activation_scale is None else activation_scale[run]
            y = dequantised(y, weight_scale[group], factor, None if bias is None else bias[group])
        if swiglu_mode == _CLAMPED_PAIRS:
            gate, linear = y[:, 0::2], y[:, 1::2]
        else:
            gate, linear = y.chunk(2, -1)[:: 1 if activate_left else -1]
        y = glu(gate, linear, *(clamp_limit, glu_alpha, glu_bias) if swiglu_mode else ())
        if quant_mode == 1:
            return quantised_rows(y if quant_scale is None else y * quant_scale[group])
        assert quant_scale is not None
        y = y / quant_scale[group] + (0 if quant_offset is None else quant_offset[group])
        return saturated(y), unwritten(y, y.shape[:1], torch.float32)

    codes, scales = _each_group(rows, group_index, quantise)
    return codes.view(*x.shape[:-1], width // 2), scales.view(x.shape[:-1])


def _by_group(
    name: str, x: Tensor | None, count: int, widths: tuple[int, ...], dtypes: Any
) -> Tensor | None:
    if x is None:
        return None
    if x.ndim == 1 and (count == 1 or 1 in widths):
        x = x[None] if count == 1 else x[:, None]
    one_of(f"{name}'s columns", expect(name, x, (count, "H"), dtypes).shape[1], widths)
    return x


def _each_group(
    x: Tensor, counts: Tensor | None, quantise: Callable[[int, slice], tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor]:
    if counts is None:
        return quantise(0, slice(None))
    codes = unwritten(x, (len(x), x.shape[1] // 2), torch.int8)
    scales = unwritten(x, (len(x),), torch.float32)
    for group, run in groups.runs("group_index", counts, groups.COUNTS, counts.numel(), len(x)):
        codes[run], scales[run] = quantise(group, run)
    return codes, scales


@operator(
    """_C_ascend::npu_dequant_swiglu_quant(Tensor x, *, Tensor? weight_scale=None,
    Tensor? activation_scale=None, Tensor? bias=None, Tensor? quant_scale=None,
    Tensor? quant_offset=None, Tensor? group_index=None, bool activate_left=True, int quant_mode=0,
    int swiglu_mode=0, float clamp_limit=0.0, float glu_alpha=1.0, float glu_bias=0.0)
    -> (Tensor y, Tensor scale)""",
    chips=A2_A3,
    modes="""It is torch_npu's operator, except that its SwiGLU mode 1 splits the input in halves,
    as torch_npu's mode 2 does, and a `clamp_limit` of 0 means no clamp.""",
    missing="SwiGLU mode 1 on floats without groups.",
    source="vllm-ascend's binding, kernel and callers.",
)
def vllm_dequant_swiglu_quant(swiglu_mode: int, **given: Any) -> tuple[Tensor, Tensor]:
    one_of("swiglu_mode", swiglu_mode, (0, 1))
    checks.check_not_negative("clamp_limit", given["clamp_limit"])
    if swiglu_mode and given["x"].dtype != torch.int32 and given["group_index"] is None:
        not_emulated("swiglu_mode=1 on floats without a group_index")
    return npu_dequant_swiglu_quant(swiglu_mode=swiglu_mode and _CLAMPED_HALVES, **given)


@operator(
    """custom::npu_swiglu_clip_quant(Tensor x, Tensor group_index, Tensor group_alpha, *,
    bool activate_left=False, int quant_mode=1, int clamp_mode=1) -> (Tensor, Tensor)""",
    chips=A2_A3,
    modes="It clips each row to its group's share of the row's peak, and quantises it to int8.",
    source="cann-recipes-infer's page and example.",
)
def npu_swiglu_clip_quant(
    x: Tensor,
    group_index: Tensor,
    group_alpha: Tensor,
    activate_left: bool,
    quant_mode: int,
    clamp_mode: int,
) -> tuple[Tensor, Tensor]:
    one_of("quant_mode", quant_mode, (1,))
    one_of("clamp_mode", clamp_mode, (1,))
    multiple_of("x's channels", expect("x", x, ("T", "H"), BFLOAT16).shape[1], 64)
    expect("group_alpha", group_alpha, (group_index.numel(),), FLOAT32)

    def quantise(group: int, run: slice) -> tuple[Tensor, Tensor]:
        gate, linear = x[run].chunk(2, -1)[:: 1 if activate_left else -1]
        return clipped_rows(glu(gate, linear), group_alpha[group])

    return _each_group(x, group_index, quantise)
