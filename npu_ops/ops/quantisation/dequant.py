"""The inverse of block quantisation."""

from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.annotations import dtype_in
from npu_ops._core.op import Arguments, Outputs, Sample, Sampler, op, samples
from npu_ops.formats import quantised
from npu_ops.ops.quantisation import inputs
from npu_ops.ops.quantisation.calls import DequantiseCall
from npu_ops.ops.quantisation.inputs import BlockSize


def _prepare(args: Arguments, outputs: Outputs) -> DequantiseCall:
    y, scale, block = args.y, args.scale, (args.row_block_size, args.col_block_size)
    checks.check_least_rank("y", y, 2, "[..., M, N]")
    checks.check_kind("y", y, quantised.FORMATS, y.device)
    checks.check_tensor(
        "scale", scale, inputs.scale_shape(y, *block), checks.FLOAT_DTYPES, y.device
    )
    x = outputs.allocate("x", y.shape, args.dtype)
    return DequantiseCall(
        inputs.matrices(y), inputs.matrices(scale), inputs.matrices(x), inputs.block_in(y, *block)
    )


@op(_prepare, required=("row_block_size", "col_block_size", "dtype"))
def block_dequant(
    y: Tensor,
    scale: Tensor,
    *,
    row_block_size: BlockSize = 1,
    col_block_size: BlockSize = 128,
    dtype: Annotated[torch.dtype, dtype_in(inputs.DTYPES)] = torch.float32,
    backend: str | None = None,
) -> Tensor:
    """Return each value times its block's scale, computed in float32 and rounded to `dtype`.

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


@samples(block_dequant)
def _samples(sampler: Sampler) -> Iterator[Sample]:
    every_byte = torch.arange(1024).byte().view(4, 256)
    rows = sampler.size(3)
    columns = sampler.size(100)
    sample: Sample = {"row_block_size": rows, "col_block_size": columns}
    sample["scale"] = sampler.normal(*inputs.scale_shape(every_byte, rows, columns))
    for case in inputs.DST_TYPES:
        yield from (
            sample | {"y": every_byte.view(case["dst_type"]), "dtype": x} for x in inputs.DTYPES
        )
