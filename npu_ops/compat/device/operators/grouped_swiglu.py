"""The first half of a W8A8 expert: a grouped int8 product, SwiGLU, and int8 again."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.constraints import Sizes
from npu_ops.compat.device.operators import groups
from npu_ops.compat.device.operators.arguments import (
    FLOAT32,
    FLOATS,
    INT8,
    as_dtype,
    chip_name,
    expect,
    expect_int8,
    expect_nz,
    not_emulated,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import (
    dequantised,
    product,
    quantised_rows,
    swiglu,
    unwritten,
)
from npu_ops.compat.device.operators.declaration import A2_A3, operator

_MISSING = "int4 weights."
_SOURCE = "vllm-ascend's binding, page and kernel."


@operator(
    """_C_ascend::grouped_matmul_swiglu_quant_v2(Tensor x, Tensor[] weight, Tensor[] weight_scale,
    Tensor x_scale, Tensor group_list, Tensor? smooth_scale=None,
    Tensor[]? weight_assist_matrix=None, Tensor? bias=None, int? dequant_mode=0,
    int? dequant_dtype=0, int? quant_mode=0, int? quant_dtype=0, bool transpose_weight=False,
    int group_list_type=0, int[2] tuning_config=[], float swiglu_limit=0.0)
    -> (Tensor output, Tensor output_scale)""",
    chips=A2_A3,
    modes="int8 weights in the NZ format, stacked or listed, with the groups' ends or counts.",
    missing=_MISSING,
    source=_SOURCE,
)
def grouped_matmul_swiglu_quant(
    x: Tensor,
    weight: Sequence[Tensor],
    weight_scale: Sequence[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    group_list_type: int,
    swiglu_limit: float,
    tuning_config: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    one_of("group_list_type", group_list_type, (groups.ENDS, groups.COUNTS))
    checks.check_size("weight", len(weight), 1, 1024, "tensors")
    expect_int8("x", x)
    expect_int8("weight", weight[0])
    on_a5 = chip_name() == "A5"
    if weight[0].ndim == 5:  # NZ, spelt out: [E, N / 32, K / 16, 16, 32]
        weight = [weight[0].permute(0, 2, 3, 1, 4).flatten(3).flatten(1, 2)]
    elif weight[0].ndim == 3 and not on_a5:
        expect_nz("weight", weight[0])
    rows, depth = expect("x", x, ("M", "K"), INT8).shape
    weights = groups.by_expert(weight, 2)
    columns = expect("weight", weights[0], (depth, "N"), INT8).shape[1]
    one_of("weight's columns", columns, Sizes(checks.INT32_MAX if on_a5 else 10240, step=2))
    groups.expect_each("weight", weight, len(weights), (depth, columns), INT8)
    factors = groups.expect_each("weight_scale", weight_scale, len(weights), (columns,), FLOATS)
    expect("x_scale", x_scale, (rows,), FLOAT32)

    codes = unwritten(x, (rows, columns // 2), torch.int8)
    scales = unwritten(x, (rows,), torch.float32)
    for expert, run in groups.runs("group_list", group_list, group_list_type, len(weights), rows):
        y = dequantised(product(x[run], weights[expert]), factors[expert], x_scale[run])
        codes[run], scales[run] = quantised_rows(swiglu(y, swiglu_limit))
    return codes, scales


@operator(
    """_C_ascend::grouped_matmul_swiglu_quant_weight_nz(Tensor x, Tensor weight,
    Tensor weight_scale, Tensor x_scale, Tensor group_list, *, Tensor? bias=None,
    Tensor? offset=None, float swiglu_limit=0.0)
    -> (Tensor output, Tensor output_scale, Tensor output_offset)""",
    chips=A2_A3,
    modes="Stacked int8 weights in the NZ format, with the groups' ends. The offset is NaN.",
    missing=_MISSING,
    source=_SOURCE,
)
def stacked(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    group_list: Tensor,
    swiglu_limit: float,
) -> tuple[Tensor, Tensor, Tensor]:
    results = grouped_matmul_swiglu_quant(
        x, [weight], [weight_scale], x_scale, group_list, groups.ENDS, swiglu_limit
    )
    return *results, unwritten(x, (), torch.float32)


@operator(
    """_C_ascend::grouped_matmul_swiglu_quant_weight_nz_tensor_list(Tensor x, Tensor[] weight,
    Tensor[] weight_scale, Tensor x_scale, Tensor group_list, *, Tensor? bias=None,
    Tensor? offset=None, float swiglu_limit=0.0)
    -> (Tensor output, Tensor output_scale, Tensor output_offset)""",
    chips=A2_A3,
    modes="One int8 weight for each expert, with the groups' ends. The offset is NaN.",
    missing=_MISSING,
    source=_SOURCE,
)
def listed(
    x: Tensor,
    weight: Sequence[Tensor],
    weight_scale: Sequence[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    swiglu_limit: float,
) -> tuple[Tensor, Tensor, Tensor]:
    results = grouped_matmul_swiglu_quant(
        x, weight, weight_scale, x_scale, group_list, groups.ENDS, swiglu_limit
    )
    return *results, unwritten(x, (len(x),), torch.float32)


@operator(
    """npu::npu_grouped_matmul_swiglu_quant_v2(Tensor x, Tensor[] weight, Tensor[] weight_scale,
    Tensor x_scale, Tensor group_list, *, Tensor? smooth_scale=None,
    Tensor[]? weight_assist_matrix=None, Tensor? bias=None, int? dequant_mode=0,
    int? dequant_dtype=6, int? quant_mode=0, int? quant_dtype=1, int? group_list_type=0,
    int[]? tuning_config=None, int? x_dtype=None, int? weight_dtype=None,
    int? weight_scale_dtype=None, int? x_scale_dtype=None) -> (Tensor, Tensor)""",
    modes="Stacked int8 weights, which A2 and A3 take only in the NZ format.",
    missing="int4, fp8, hifloat8 and fp4, and dequantisation to 16 bits.",
    source="op-plugin's page.",
)
def npu_grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: Sequence[Tensor],
    weight_scale: Sequence[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    dequant_dtype: int | None,
    quant_dtype: int | None,
    group_list_type: int | None,
    tuning_config: Sequence[int] | None,
) -> tuple[Tensor, Tensor]:
    for name, number, only in (
        ("dequant_dtype", dequant_dtype, torch.float32),
        ("quant_dtype", quant_dtype, torch.int8),
    ):
        if number and as_dtype(name, number) != only:  # the vendor's page gives 0 as the default
            not_emulated(f"{name}={number}")
    one_of("weight's length", len(weight), (1,))
    return grouped_matmul_swiglu_quant(
        x, weight, weight_scale, x_scale, group_list, group_list_type or 0, 0.0
    )
