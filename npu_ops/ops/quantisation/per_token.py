"""Quantisation of each token to fp8 in groups of channels, as FastDeploy does it."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Annotated

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.annotations import Converter
from npu_ops._core.checks import Integers
from npu_ops._core.op import Arguments, Outputs, Sample, Sampler, op, samples
from npu_ops.ops.quantisation import inputs
from npu_ops.ops.quantisation.calls import FastDeployRule, QuantiseCall
from npu_ops.ops.quantisation.inputs import BlockSize, OutPair, Pair

_FINE_GRAINED_VARIABLE = "PER_TOKEN_QUANT_FP8_USE_FINEGRAINED_RANGE"


def _as_fine_grained(name: str, value: object) -> bool:
    if value is not None:
        return checks.as_flag(name, value)
    text = os.environ.get(_FINE_GRAINED_VARIABLE, "").strip() or "0"
    try:
        return int(text) != 0
    except ValueError:
        checks.refuse(_FINE_GRAINED_VARIABLE, "an integer", repr(text))


_FineGrained = Annotated[bool | None, Converter("bool", _as_fine_grained, default=False)]


def _prepare(args: Arguments, outputs: Outputs, padded: bool = False) -> QuantiseCall:
    x, counts = args.x, vars(args).get("recv_expert_count")
    checks.check_rank("x", x, *((2, "[T, H]") if counts is None else (3, "[E, M, H]")))
    checks.check_kind("x", x, inputs.DTYPES, x.device)
    checks.check_tensor("recv_expert_count", counts, (x.shape[0],), checks.INDEX_DTYPES, x.device)
    shape = inputs.scale_shape(x, 1, args.block_size)
    if padded:
        shape = (shape[0] + 3) // 4 * 4, shape[1]
    q, scale = inputs.allocate(outputs, x, torch.float8_e4m3fn, shape, padded or counts is not None)
    block = inputs.block_in(x, 1, args.block_size)
    rule = FastDeployRule(args.fine_grained_range, args.use_ue8m0)
    return QuantiseCall(
        inputs.matrices(x),
        inputs.matrices(q),
        inputs.matrices(scale),
        block,
        rule,
        live_rows=counts,
    )


@op(_prepare, out=inputs.PAIR_OUT)
def per_token_quant(
    x: Tensor,
    block_size: BlockSize = 128,
    *,
    fine_grained_range: _FineGrained = None,
    use_ue8m0: bool = False,
    out: OutPair | None = None,
    backend: str | None = None,
) -> Pair:
    """Quantise each row to float8_e4m3fn, with one scale for each `block_size` values.

    With m = max(amax, 1e-10): scale = m / 448 and q = round(x * 448 / m). A block that holds NaN or
    infinity gets a NaN scale and NaN values.

    Args:
        x: [T, H] in bfloat16, float16 or float32.
        block_size: Values that share a scale. A row's last block may be shorter.
        fine_grained_range: Multiplies m by 7, which keeps q within ±64. None follows the
            environment variable PER_TOKEN_QUANT_FP8_USE_FINEGRAINED_RANGE.
        use_ue8m0: Rounds the scale up to a power of two, and then q = round(x / scale).
        out: (q, scale), to receive the results.
        backend: Forces a back end.

    Returns:
        q [T, H], and float32 scales [T, G], where G = ceil(H / block_size).

    Raises:
        ParametersInvalid: For a bad argument, before anything is written.
        BackendUnavailable: If a forced back end cannot serve the call.
    """


@op(partial(_prepare, padded=True), out=inputs.PAIR_OUT)
def per_token_quant_padding(
    x: Tensor,
    block_size: BlockSize = 128,
    *,
    fine_grained_range: _FineGrained = None,
    use_ue8m0: bool = False,
    out: OutPair | None = None,
    backend: str | None = None,
) -> Pair:
    """`per_token_quant`, with its scales laid out for a GEMM.

    Returns:
        q [T, H], and float32 scales [T4, G] with strides (1, T4), where T4 is T rounded up to a
        multiple of 4. The added rows are 0.
    """


@op(_prepare, out=inputs.PAIR_OUT)
def masked_per_token_quant(
    x: Tensor,
    recv_expert_count: Integers,
    block_size: BlockSize = 128,
    *,
    fine_grained_range: _FineGrained = None,
    use_ue8m0: bool = False,
    out: OutPair | None = None,
    backend: str | None = None,
) -> Pair:
    """`per_token_quant` on the first `recv_expert_count[e]` rows of each expert in x [E, M, H].

    Counts are clamped to [0, M]. The other rows may hold anything; their values and scales are 0.

    Returns:
        q [E, M, H], and float32 scales [E, M, G] with strides (G * M, 1, M).
    """


@samples(per_token_quant)
@samples(per_token_quant_padding)
def _samples(sampler: Sampler) -> Iterator[Sample]:
    cases = {"block_size": sampler.size(128)}, {"fine_grained_range": True}, {"use_ue8m0": True}
    return inputs.quantising_samples(sampler, "x", (5, 500), *cases)


@samples(masked_per_token_quant)
def _masked_samples(sampler: Sampler) -> Iterator[Sample]:
    counts = torch.tensor(sampler.lengths(5, 0, 2, most=9))
    case = {"recv_expert_count": counts, "block_size": sampler.size(128)}
    return inputs.quantising_samples(sampler, "x", (3, 5, 500), case)
