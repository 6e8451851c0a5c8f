"""Matrix products of floats, one for each head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.compat.device.operators.arguments import (
    FLOAT32,
    FLOATS,
    HALVES,
    INT64,
    absent,
    chip_name,
    expect,
    expect_contiguous,
    is_real,
    multiple_of,
    not_emulated,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import as_scale, head_product, product, saturated
from npu_ops.compat.device.operators.declaration import A2_A3, operator

_SAME, _SWAPPED = [0, 1, 2], [1, 0, 2]


@operator(
    """_C_ascend::batch_matmul_transpose(Tensor tensor_a, Tensor tensor_b, Tensor tensor_c,
    str? format_mode=None, str? quant_mode=None) -> ()""",
    chips=A2_A3,
    modes="It writes each head's product into `tensor_c`, for up to 1024 tokens.",
    missing="The `NZ` format mode.",
    source="vllm-ascend's binding, tiling and caller.",
)
@operator(
    """npu::batch_matmul_transpose(Tensor tensor_a, Tensor tensor_b, Tensor(a!) tensor_c,
    str? format_mode=None, str? quant_mode=None) -> ()""",
    chips=A2_A3,
    modes="It is sgl-kernel-npu's build of `_C_ascend::batch_matmul_transpose`.",
    missing="The `NZ` format mode.",
    source="sgl-kernel-npu's binding and page.",
)
def batch_matmul_transpose(
    tensor_a: Tensor,
    tensor_b: Tensor,
    tensor_c: Tensor,
    format_mode: str | None,
    quant_mode: str | None,
) -> None:
    one_of("format_mode", format_mode, (None, "ND", "NZ"))
    if format_mode == "NZ":
        not_emulated("format_mode='NZ'")
    # The kernel takes only floats, so it never reads this.
    modes = None, "per_channel_symm", "per_channel_asymm", "per_token_symm"
    one_of("quant_mode", quant_mode, modes)
    tokens, heads, width = expect("tensor_a", tensor_a, ("T", "N", "K"), HALVES).shape
    if is_real(tensor_a):
        checks.check_size("tensor_a", tokens, 1, 1024, "tokens")
    expect("tensor_b", tensor_b, (heads, width, "V"), (tensor_a.dtype,))
    expect("tensor_c", tensor_c, (tokens, heads, tensor_b.shape[2]), (tensor_a.dtype,))
    # The kernel is given bare pointers.
    expect_contiguous(tensor_a=tensor_a, tensor_b=tensor_b, tensor_c=tensor_c)
    if is_real(tensor_c):
        tensor_c.detach().copy_(head_product(tensor_a, tensor_b).detach())


@operator(
    """npu::npu_transpose_batchmatmul(Tensor input, Tensor weight, *, Tensor? bias=None,
    Tensor? scale=None, int[]? perm_x1=None, int[]? perm_x2=None, int[]? perm_y=None,
    int? batch_split_factor=1) -> Tensor""",
    modes="Both input orders, `batch_split_factor`, and an int8 result from `scale`.",
    source="op-plugin's page and tests.",
)
def npu_transpose_batchmatmul(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    scale: Tensor | None,
    perm_x1: Sequence[int] | None,
    perm_x2: Sequence[int] | None,
    perm_y: Sequence[int] | None,
    batch_split_factor: int | None,
) -> Tensor:
    on_a5, parts = chip_name() == "A5", 1 if batch_split_factor is None else batch_split_factor
    absent("since no chip takes one", bias=bias)
    one_of("perm_x1", list(perm_x1 or _SAME), (_SAME, _SWAPPED))
    one_of("perm_x2", list(perm_x2 or _SAME), (_SAME, [0, 2, 1]) if on_a5 else (_SAME,))
    one_of("perm_y", list(perm_y or _SWAPPED), (_SWAPPED,))
    x = expect("input", input, ("B", "M", "K"), FLOATS).permute(*perm_x1 or _SAME)
    weight = expect("weight", weight, ("B", "K", "N"), (x.dtype,)).permute(*perm_x2 or _SAME)
    batch, rows, depth = x.shape
    columns = expect("weight", weight, (batch, depth, "N"), (x.dtype,)).shape[2]
    if not on_a5:
        multiple_of("weight's rows", depth, 16)
        multiple_of("weight's columns", columns, 16)
    if parts < 1 or batch % parts:
        checks.refuse("batch_split_factor", f"a divisor of the batch, {batch}", parts)

    y = head_product(x.transpose(0, 1), weight)
    if scale is not None:
        one_of("batch_split_factor, with a scale", parts, (1,))
        expect("scale", scale, (batch * columns,), INT64)
        return saturated(y.view(rows, 1, -1) * as_scale(scale))
    if parts > 1:
        y = y.view(rows, parts, -1).transpose(0, 1).contiguous()
    return y.to(x.dtype)


@operator(
    "atb::_npu_matmul_add_fp32(Tensor x, Tensor weight, Tensor(a!) C) -> ()",
    chips=A2_A3,
    modes="It adds the product of the transposed `x` and `weight` to `C`.",
    source="op-plugin's binding. vllm-ascend calls it once, to start the ATB library.",
)
@torch.no_grad()
def npu_matmul_add_fp32(x: Tensor, weight: Tensor, C: Tensor) -> None:
    expect("x", x, ("K", "M"), HALVES)
    expect("weight", weight, (len(x), "N"), (x.dtype,))
    expect("C", C, (x.shape[1], weight.shape[1]), FLOAT32)
    C.add_(product(x.T, weight))
