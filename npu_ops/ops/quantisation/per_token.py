"""per_token_quant, per_token_quant_padding and masked_per_token_quant, after FastDeploy's."""

import os
from functools import partial
from typing import Any

import torch
from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops._core import op as library
from npu_ops._core.checks import Integers
from npu_ops._core.op import Op, Run
from npu_ops.ops.quantisation.calls import FastDeployRule, QuantiseCall
from npu_ops.ops.quantisation.inputs import (
    DTYPES,
    OUT_SCHEMA,
    Pair,
    as_block_size,
    as_pair,
    block_in,
    matrices,
    outputs,
    scale_shape,
)

_FINE_GRAINED_VARIABLE = "PER_TOKEN_QUANT_FP8_USE_FINEGRAINED_RANGE"
_PLAIN, _PADDING, _MASKED = "per_token_quant", "per_token_quant_padding", "masked_per_token_quant"


def per_token_quant(
    x: Tensor,
    block_size: int = 128,
    *,
    fine_grained_range: bool | None = None,
    use_ue8m0: bool = False,
    out: Pair | None = None,
    backend: str | None = None,
) -> Pair:
    """Quantise each row to float8_e4m3fn, with one scale for each `block_size` values.

    With m = max(amax, 1e-10): scale = m / 448 and q = round(x * 448 / m). A block that holds NaN or
    infinity gets a NaN scale and NaN codes.

    Args:
        x: [T, H] in bfloat16, float16 or float32.
        block_size: Values that share a scale. A row's last block may be shorter.
        fine_grained_range: Multiplies m by 7, which keeps codes within 64. None follows the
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
    tensors = (checks.as_tensor("x", x),)
    return _call(_plain_ops, tensors, block_size, fine_grained_range, use_ue8m0, out, backend)


def per_token_quant_padding(
    x: Tensor,
    block_size: int = 128,
    *,
    fine_grained_range: bool | None = None,
    use_ue8m0: bool = False,
    out: Pair | None = None,
    backend: str | None = None,
) -> Pair:
    """`per_token_quant`, with its scales laid out for a GEMM.

    Returns:
        q [T, H], and float32 scales [T4, G] with strides (1, T4), where T4 is T rounded up to a
        multiple of 4. The added rows are 0.
    """
    tensors = (checks.as_tensor("x", x),)
    return _call(_padding_ops, tensors, block_size, fine_grained_range, use_ue8m0, out, backend)


def masked_per_token_quant(
    x: Tensor,
    recv_expert_count: Integers,
    block_size: int = 128,
    *,
    fine_grained_range: bool | None = None,
    use_ue8m0: bool = False,
    out: Pair | None = None,
    backend: str | None = None,
) -> Pair:
    """`per_token_quant` on the first `recv_expert_count[e]` rows of each expert in x [E, M, H].

    Counts are clamped to [0, M]. The other rows may hold anything; their codes and scales are 0.

    Returns:
        q [E, M, H], and float32 scales [E, M, G] with strides (G * M, 1, M).
    """
    counts = checks.as_integers("recv_expert_count", recv_expert_count, checks.as_tensor("x", x))
    tensors = x, checks.as_tensor("recv_expert_count", counts)
    return _call(_masked_ops, tensors, block_size, fine_grained_range, use_ue8m0, out, backend)


def _as_fine_grained(value: object) -> bool:
    if value is not None:
        return checks.as_flag("fine_grained_range", value)
    text = os.environ.get(_FINE_GRAINED_VARIABLE, "").strip() or "0"
    try:
        return int(text) != 0
    except ValueError:
        checks.refuse(_FINE_GRAINED_VARIABLE, "an integer", repr(text))


def _call(
    ops: tuple[Op, Op],
    tensors: tuple[Tensor, ...],
    block_size: int,
    fine_grained_range: bool | None,
    use_ue8m0: bool,
    out: Pair | None,
    backend: str | None,
) -> Pair:
    options = (
        as_block_size("block_size", block_size),
        _as_fine_grained(fine_grained_range),
        checks.as_flag("use_ue8m0", use_ue8m0),
        dispatch.as_backend_name(backend),
    )
    if out is None:
        results: Pair = ops[0](*tensors, *options)
        return results
    out = as_pair(out)
    ops[1](*out, *tensors, *options)
    return out


def _quantise(
    name: str, run: Run, out_codes: Tensor | None, out_scales: Tensor | None, x: Tensor, *given: Any
) -> Pair:
    counts = given[0] if name == _MASKED else None
    block_size, fine_grained, power_of_two, backend = given[-4:]
    checks.check_rank("x", x, *((2, "[T, H]") if counts is None else (3, "[E, M, H]")))
    checks.check_kind("x", x, DTYPES, x.device)
    checks.check_tensor("recv_expert_count", counts, (x.shape[0],), checks.INDEX_DTYPES, x.device)
    block_size = as_block_size("block_size", block_size)

    shape = scale_shape(x, 1, block_size)
    if name == _PADDING:
        shape = (shape[0] + 3) // 4 * 4, shape[1]
    out = out_codes, out_scales
    q, scale = outputs(
        x, out, torch.float8_e4m3fn, shape, rows_adjacent=name != _PLAIN, also_read=counts
    )
    block, rule = block_in(x, 1, block_size), FastDeployRule(fine_grained, power_of_two)
    call = QuantiseCall(matrices(x), matrices(q), matrices(scale), block, rule, live_rows=counts)
    run(name, call, backend)
    return library.deliver(q, out_codes), library.deliver(scale, out_scales)


def _register(name: str, tensors: str) -> tuple[Op, Op]:
    arguments = (
        f"{tensors}, int block_size=128, bool fine_grained_range=False, bool use_ue8m0=False, "
        "str? backend=None"
    )
    body = partial(_quantise, name)
    return (
        library.register(name, arguments, "(Tensor, Tensor)", body, outs=2),
        library.register_into(name, OUT_SCHEMA, arguments, body),
    )


_plain_ops = _register(_PLAIN, "Tensor x")
_padding_ops = _register(_PADDING, "Tensor x")
_masked_ops = _register(_MASKED, "Tensor x, Tensor recv_expert_count")
