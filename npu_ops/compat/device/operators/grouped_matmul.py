"""Matrix products with one weight for each expert."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.compat.device.operators import groups
from npu_ops.compat.device.operators.arguments import (
    FLOAT32,
    FLOATS,
    HALVES,
    INT8,
    INT32,
    absent,
    as_dtype,
    expect,
    expect_int8,
    not_emulated,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import dequantised, product, saturated, unwritten
from npu_ops.compat.device.operators.declaration import OPERATORS, operator

Tensors = Sequence[Tensor]
_UNGROUPED, _BY_ROWS, _BY_DEPTH = -1, 0, 2
# For each dtype of an int8 product's result, those of the scale.
_SCALES = {
    torch.int8: (torch.int64,),
    torch.float16: FLOAT32,
    torch.bfloat16: (torch.bfloat16, torch.float32),
    torch.int32: (),
}


@operator(
    """npu::npu_grouped_matmul(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None,
    Tensor[]? scale=None, Tensor[]? offset=None, Tensor[]? antiquant_scale=None,
    Tensor[]? antiquant_offset=None, Tensor[]? per_token_scale=None, Tensor? group_list=None,
    Tensor[]? activation_input=None, Tensor[]? activation_quant_scale=None,
    Tensor[]? activation_quant_offset=None, int? split_item=0, int? group_type=None,
    int? group_list_type=0, int? act_type=0, int[]? tuning_config=None, int? output_dtype=None,
    int? x_dtype=None, int? weight_dtype=None, int? scale_dtype=None,
    int? per_token_scale_dtype=None) -> Tensor[]""",
    modes="""Floats, W8A8, and int8 weights with floating-point inputs. Inputs, weights and results
    are stacked or listed, with each kind of group list. Rows past the last group are NaN.""",
    missing="Groups along the inner axis, and int4, fp8, hifloat8 and fp4 inputs.",
    source="op-plugin's page, and vllm-ascend's callers for the int32 result.",
)
def npu_grouped_matmul(
    x: Tensors,
    weight: Tensors,
    bias: Tensors | None,
    scale: Tensors | None,
    antiquant_scale: Tensors | None,
    antiquant_offset: Tensors | None,
    per_token_scale: Tensors | None,
    group_list: Tensor | None,
    split_item: int | None,
    group_type: int | None,
    group_list_type: int | None,
    output_dtype: int | None,
    tuning_config: Sequence[int] | None = None,
) -> list[Tensor]:
    one_of("split_item", split_item or 0, (0, 1, 2, 3))
    one_of("group_type", group_type, (_UNGROUPED, _BY_ROWS, _BY_DEPTH))
    if group_type == _BY_DEPTH:
        not_emulated("group_type=2")
    if group_type == _UNGROUPED:
        absent("since group_type is -1", group_list=group_list)
    for name, given in (("x", x), ("weight", weight)):
        checks.check_size(name, len(given), 1, 1024, "tensors")
    dtype = x[0].dtype if output_dtype is None else as_dtype("output_dtype", output_dtype)
    experts = _experts(x[0], weight, bias, scale, antiquant_scale, antiquant_offset, dtype)
    if per_token_scale:
        one_of("x, with per_token_scale", x[0].dtype, INT8)
        one_of("per_token_scale's length", len(per_token_scale), (len(x),))
    for i, each in enumerate(x):
        leading = "MMMMM"[: max(1, each.ndim - 1) if group_list is None else 1]
        depth = len(experts[i % len(experts)]["weight"])
        expect(f"x[{i}]", each, (*leading, depth), (x[0].dtype,))
        if per_token_scale:
            expect(f"per_token_scale[{i}]", per_token_scale[i], each.shape[:1], FLOAT32)

    joined = (split_item or 0) >= 2
    if joined or len(x) != len(experts):
        for other in experts:
            one_of("weight's columns", other["weight"].shape[1], experts[0]["weight"].shape[1:])
    if len(x) > 1 or group_list is None:
        if len(x) != len(experts):
            checks.refuse("x", f"{len(experts)} tensors, or one and a group_list", len(x))
        row_scales: Sequence[Tensor | None] = per_token_scale or [None] * len(x)
        parts = zip(x, row_scales, experts, strict=True)
        ys = [_multiply(rows, factor, dtype, **expert) for rows, factor, expert in parts]
        return [torch.cat(ys)] if joined else ys

    runs = groups.runs("group_list", group_list, group_list_type or 0, len(experts), len(x[0]))
    y = unwritten(x[0], (len(x[0]), experts[0]["weight"].shape[1]), dtype)
    for expert, run in runs:
        one_of("weight's rows", len(experts[expert]["weight"]), x[0].shape[1:])
        factor = per_token_scale[0][run] if per_token_scale else None
        y[run] = _multiply(x[0][run], factor, dtype, **experts[expert])
    owned = dict(runs)
    return [y] if joined else [y[owned.get(i, slice(0))].clone() for i in range(len(experts))]


def _experts(
    x: Tensor,
    weight: Tensors,
    bias: Tensors | None,
    scale: Tensors | None,
    antiquant_scale: Tensors | None,
    antiquant_offset: Tensors | None,
    dtype: torch.dtype,
) -> list[dict[str, Tensor]]:
    """Check what belongs to the weights, and return it expert by expert."""
    weights = groups.by_expert(weight, 2)
    checks.check_size("weight", len(weights), 1, 1024, "experts")
    wanted: dict[str, tuple[Tensors | None, Sequence[torch.dtype]]] = {}
    biases: Sequence[torch.dtype] = (torch.float16,) if x.dtype == torch.float16 else FLOAT32
    if x.dtype not in FLOATS:
        expect_int8("x", x)
        expect_int8("weight", weights[0])
        one_of("output_dtype", dtype, _SCALES)
        biases = (*INT32, *FLOATS) if dtype in HALVES else INT32
        if dtype != torch.int32:
            wanted["scale"] = scale, _SCALES[dtype]
    else:
        one_of("output_dtype", dtype, (x.dtype,))
        absent("since x is not int8", scale=scale or None)
        if x.dtype in HALVES and weights[0].dtype not in FLOATS:
            expect_int8("weight", weights[0])
            wanted["antiquant_scale"] = antiquant_scale, (x.dtype,)
            wanted["antiquant_offset"] = antiquant_offset, (x.dtype,)
    if "antiquant_scale" not in wanted:
        one_of("weight", weights[0].dtype, (x.dtype,))
        absent("unless only the weight is int8", antiquant_scale=antiquant_scale or None)
    if bias:
        wanted["bias"] = bias, biases

    groups.expect_each("weight", weight, len(weights), ("K", "N"), (weights[0].dtype,))
    experts = [{"weight": each} for each in weights]
    for name, (tensors, dtypes) in wanted.items():
        columns = groups.expect_each(name, tensors, len(weights), ("N",), dtypes)
        for expert, each in zip(experts, columns, strict=True):
            one_of(f"{name}'s columns", len(each), expert["weight"].shape[1:])
            expert[name] = each
    return experts


def _multiply(x: Tensor, row_scale: Tensor | None, dtype: torch.dtype, **expert: Tensor) -> Tensor:
    weight, bias = expert["weight"], expert.get("bias")
    if "antiquant_scale" in expert:
        weight = (weight + expert["antiquant_offset"]) * expert["antiquant_scale"]
    y = product(x, weight)
    if "scale" in expert:
        y = dequantised(y, expert["scale"], row_scale, bias)
    elif bias is not None:
        y = y + bias
    return saturated(y) if dtype == torch.int8 else y.to(dtype)


@operator(
    """npu::npu_grouped_matmul.List(Tensor[] x, Tensor[] weight, *, Tensor[]? bias=None,
    Tensor[]? scale=None, Tensor[]? offset=None, Tensor[]? antiquant_scale=None,
    Tensor[]? antiquant_offset=None, Tensor[]? per_token_scale=None, int[]? group_list=None,
    Tensor[]? activation_input=None, Tensor[]? activation_quant_scale=None,
    Tensor[]? activation_quant_offset=None, int? split_item=0, int? group_type=None,
    int? group_list_type=0, int? act_type=0, ScalarType? output_dtype=None) -> Tensor[]""",
    modes="It is `npu_grouped_matmul`, with the groups' ends in a list.",
    missing="The same as for `npu_grouped_matmul`.",
    source="op-plugin's page.",
)
def npu_grouped_matmul_listed(group_list: Sequence[int] | None, **given: Any) -> Any:
    ends = torch.tensor(group_list) if group_list else None
    if given["group_type"] in (None, _UNGROUPED):  # this form goes by its other arguments
        given["group_type"] = _UNGROUPED if ends is None else _BY_ROWS
    return OPERATORS["npu::npu_grouped_matmul"](group_list=ends, **given)
