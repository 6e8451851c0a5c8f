"""fa_block_quant_preprocess, the drop-in for MindIE-SD's function of that name."""

from collections.abc import Iterator
from typing import Annotated, NoReturn

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.annotations import one_of
from npu_ops._core.op import Arguments, Outputs, Sample, Sampler, op, samples
from npu_ops.formats import quantised
from npu_ops.layout import check_layout
from npu_ops.ops.quantisation import inputs
from npu_ops.ops.quantisation.calls import AscendRule, QuantiseCall
from npu_ops.ops.quantisation.inputs import BlockSize, DstType, OutPair, Pair

_CHANNELS = 128


def _prepare(args: Arguments, outputs: Outputs) -> QuantiseCall:
    x = args.input_tensor
    dtype = quantised.stored_dtype(args.dst_type)
    block = (args.block_size, _CHANNELS)
    check_layout("input_tensor", x, args.layout)
    checks.check_kind("input_tensor", x, inputs.DTYPES, x.device)
    x = x if args.layout == "BNSD" else x.transpose(1, 2)
    y, scale = inputs.allocate(outputs, x, dtype, inputs.scale_shape(x, *block))
    return QuantiseCall(
        x, y, scale, inputs.block_in(x, *block), AscendRule(quantised.FORMATS[dtype].largest)
    )


@op(_prepare, out=inputs.PAIR_OUT)
def fa_block_quant_preprocess(
    input_tensor: Tensor,
    block_size: BlockSize = 128,
    dst_type: DstType = torch.float8_e4m3fn,
    *,
    layout: Annotated[str, one_of(("BNSD", "BSND"))] = "BNSD",
    out: OutPair | None = None,
    backend: str | None = None,
    **kwargs: NoReturn,
) -> Pair:
    """Quantise attention's queries, keys or values, in blocks of tokens by 128 channels of a head.

    The arithmetic is that of `npu_dynamic_block_quant`.

    Args:
        input_tensor: [B, N, S, D] or [B, S, N, D] in bfloat16, float16 or float32.
        block_size: Tokens in a block. Ascend's attention kernels take 128, 256 or 512.
        dst_type: As in `npu_dynamic_block_quant`.
        layout: "BNSD" or "BSND".
        out: (y, scale), to receive the results.
        backend: Forces a back end.
        **kwargs: Ignored, with a warning. A type checker refuses them.

    Returns:
        y, always [B, N, S, D], and float32 scales [B, N, ceil(S / block_size), ceil(D / 128)].

    Raises:
        ParametersInvalid: For a bad argument, before anything is written.
        BackendUnavailable: If a forced back end cannot serve the call.
    """


@samples(fa_block_quant_preprocess)
def _samples(sampler: Sampler) -> Iterator[Sample]:
    by_token = {"block_size": sampler.size(1), "dst_type": torch.int8}
    cases = [*inputs.DST_TYPES, {"layout": "BSND"}, by_token]
    return inputs.quantising_samples(sampler, "input_tensor", (1, 130, 2, 72), *cases)
