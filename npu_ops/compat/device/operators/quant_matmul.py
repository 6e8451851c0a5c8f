"""The int8 matrix product of a W8A8 linear layer."""

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.compat.device.operators.arguments import (
    FLOAT32,
    absent,
    as_dtype,
    expect,
    expect_int8,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import dequantised, product, saturated
from npu_ops.compat.device.operators.declaration import operator

# For each dtype of the result, those of the scale.
_SCALES = {
    torch.int8: (torch.float32, torch.int64),
    torch.float16: (torch.float32, torch.int64),
    torch.bfloat16: (torch.float32, torch.bfloat16),
    torch.int32: (torch.float32, torch.bfloat16),
}


@operator(
    """npu::npu_quant_matmul(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None,
    Tensor? pertoken_scale=None, Tensor? bias=None, int? output_dtype=None, int? x1_dtype=None,
    int? x2_dtype=None, int? pertoken_scale_dtype=None, int? scale_dtype=None,
    int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor""",
    modes="""int8 inputs, static or with a scale for each token, to int8, float16, bfloat16 or the
    raw int32 sums.""",
    missing="int4, fp8, hifloat8 and fp4 inputs.",
    source="op-plugin's page.",
)
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    offset: Tensor | None,
    pertoken_scale: Tensor | None,
    bias: Tensor | None,
    output_dtype: int | None,
) -> Tensor:
    for name, x in (("x1", x1), ("x2", x2)):
        expect_int8(name, x)
        checks.check_size(name, x.ndim, 2, 6, "dimensions")
        checks.check_size(name, x.shape[-1], 1, 65535, "columns")
    one_of("x2's rows", x2.shape[-2], (x1.shape[-1],))
    if any(1 != a != b != 1 for a, b in zip(x1.shape[-3::-1], x2.shape[-3::-1], strict=False)):
        checks.refuse("x2", f"a batch that broadcasts with {list(x1.shape[:-2])}", list(x2.shape))
    dtype = torch.int8 if output_dtype is None else as_dtype("output_dtype", output_dtype)
    one_of("output_dtype", dtype, _SCALES)
    columns = x2.shape[-1]
    _expect_columns("scale", scale, columns, _SCALES[dtype])
    if dtype != torch.int8:
        absent("unless the result is int8", offset=offset)
    elif offset is not None:
        _expect_columns("offset", offset, columns, FLOAT32)
    if not dtype.is_floating_point or scale.dtype == torch.int64:
        absent("with an integer result or scale", pertoken_scale=pertoken_scale)
    elif pertoken_scale is not None:
        expect("pertoken_scale", pertoken_scale, ("M",), FLOAT32)
        if len(pertoken_scale) != x1.shape[-2]:  # a batch that shares x2 counts as more rows
            rows = x1.shape[:-1].numel() if x2.ndim == 2 else x1.shape[-2]
            expect("pertoken_scale", pertoken_scale, (rows,), FLOAT32)
            pertoken_scale = pertoken_scale.view(x1.shape[:-1])

    sums = product(x1, x2)
    if bias is not None:
        late = dtype == torch.bfloat16 or pertoken_scale is not None
        shape = (len(sums), 1, columns) if bias.ndim == sums.ndim == 3 else (columns,)
        expect("bias", bias, shape, (torch.int32, dtype, torch.float32)[: 3 if late else 1])
    if dtype == torch.int32:
        return sums if bias is None else sums + bias
    y = dequantised(sums, scale, pertoken_scale, bias)
    if dtype != torch.int8:
        return y.to(dtype)
    if scale.dtype == torch.int64:
        offset = (scale << 18) >> 55  # nine signed bits from bit 37
    return saturated(y if offset is None else y + offset.round())


def _expect_columns(name: str, x: Tensor, columns: int, dtypes: tuple[torch.dtype, ...]) -> None:
    expect(name, x, (1, "N") if x.ndim == 2 else ("N",), dtypes)
    one_of(f"{name}'s length", x.shape[-1], (1, columns))
