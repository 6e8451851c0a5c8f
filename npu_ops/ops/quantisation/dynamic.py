"""Quantisation with one scale for each row, or one in all, as torch_npu does it."""

from collections.abc import Iterator
from typing import Annotated

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.annotations import Converter, one_of
from npu_ops._core.checks import Integers
from npu_ops._core.op import Arguments, Outputs, Sample, Sampler, op, samples
from npu_ops.formats import quantised
from npu_ops.ops.quantisation import inputs
from npu_ops.ops.quantisation.calls import AscendRule, QuantiseCall
from npu_ops.ops.quantisation.inputs import Pair


def _as_dst_type(name: str, value: object) -> int:
    return quantised.as_number(torch.int8 if value is None else value)


def _prepare(args: Arguments, outputs: Outputs) -> QuantiseCall:
    x, smooth, group_ends = args.input, args.smooth_scales, args.group_index
    checks.check_least_rank("input", x, 2, "[..., M, N]")
    checks.check_kind("input", x, inputs.DTYPES, x.device)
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
    per_tensor, dtype = args.quant_mode == "pertensor", quantised.stored_dtype(args.dst_type)
    y, scale = inputs.allocate(outputs, x, dtype, (1,) if per_tensor else tuple(x.shape[:-1]))
    tensors = inputs.matrices(x), inputs.matrices(y), inputs.matrices(scale[..., None])
    rule = AscendRule(quantised.largest_code(dtype, args.dst_type_max))
    smoothing = {"smooth": smooth, "group_ends": group_ends}
    return QuantiseCall(*tensors, inputs.block_in(x, 1, width), rule, per_tensor, **smoothing)


@op(_prepare)
def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Integers | None = None,
    dst_type: Annotated[torch.dtype | int | None, Converter("int", _as_dst_type)] = None,
    quant_mode: Annotated[str, one_of(("pertoken", "pertensor"))] = "pertoken",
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


@samples(npu_dynamic_quant)
def _samples(sampler: Sampler) -> Iterator[Sample]:
    per_tensor = {"quant_mode": "pertensor"}
    yield from inputs.quantising_samples(
        sampler, "input", (2, 9, 300), *inputs.DST_TYPES, per_tensor
    )
    x = sampler.normal(2, sampler.size(9), sampler.size(300), dtype=torch.bfloat16)
    smooth, ends = sampler.normal(2, x.shape[2], dtype=x.dtype), torch.tensor([1, 2 * x.shape[1]])
    yield {"input": x, "smooth_scales": smooth, "group_index": ends}
