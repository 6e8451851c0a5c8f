"""Quantisation with one scale for each block of a matrix, as torch_npu does it."""

from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.annotations import one_of
from npu_ops._core.op import Arguments, Outputs, Sample, Sampler, op, samples
from npu_ops.formats import quantised
from npu_ops.ops.quantisation import inputs
from npu_ops.ops.quantisation.calls import AscendRule, QuantiseCall
from npu_ops.ops.quantisation.inputs import BlockSize, DstType, Pair


def _prepare(args: Arguments, outputs: Outputs) -> QuantiseCall:
    x, block = args.x, (args.row_block_size, args.col_block_size)
    if x.ndim not in (2, 3):
        checks.refuse("x", "2 or 3 dimensions [(B,) M, N]", f"shape {list(x.shape)}")
    checks.check_kind("x", x, inputs.DTYPES, x.device)
    dtype = quantised.stored_dtype(args.dst_type)
    format = quantised.FORMATS[dtype]
    if args.round_mode != format.round_mode:
        expected = f"'{format.round_mode}', since dst_type is {format.name}"
        checks.refuse("round_mode", expected, repr(args.round_mode))
    if not 0 <= args.min_scale <= torch.finfo(torch.float32).max:
        checks.refuse("min_scale", "a finite float32 of 0 or more", args.min_scale)
    rule = AscendRule(quantised.largest_code(dtype, args.dst_type_max), args.min_scale)
    y, scale = inputs.allocate(outputs, x, dtype, inputs.scale_shape(x, *block))
    return QuantiseCall(
        inputs.matrices(x),
        inputs.matrices(y),
        inputs.matrices(scale),
        inputs.block_in(x, *block),
        rule,
    )


@op(_prepare)
def npu_dynamic_block_quant(
    x: Tensor,
    *,
    min_scale: float = 0.0,
    round_mode: Annotated[str, one_of(("rint", "round"))] = "rint",
    dst_type: DstType = 1,
    row_block_size: BlockSize = 1,
    col_block_size: BlockSize = 128,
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


@samples(npu_dynamic_block_quant)
def _samples(sampler: Sampler) -> Iterator[Sample]:
    block = {"row_block_size": sampler.size(64), "col_block_size": sampler.size(128)}
    return inputs.quantising_samples(
        sampler, "x", (70, 300), *inputs.DST_TYPES, block | {"min_scale": 50.0}
    )
