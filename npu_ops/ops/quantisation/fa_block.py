"""fa_block_quant_preprocess, the drop-in for MindIE-SD's function of that name."""

import warnings

import torch
from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops._core import op as library
from npu_ops._core.op import Run
from npu_ops.formats import quantised as codes
from npu_ops.layout import check_layout
from npu_ops.ops.quantisation.calls import AscendRule, QuantiseCall
from npu_ops.ops.quantisation.inputs import (
    DTYPES,
    OUT_SCHEMA,
    Pair,
    as_block_size,
    as_pair,
    block_in,
    outputs,
    scale_shape,
)

_LAYOUTS = ("BNSD", "BSND")
_CHANNELS = 128


def fa_block_quant_preprocess(
    input_tensor: Tensor,
    block_size: int = 128,
    dst_type: torch.dtype | int = torch.float8_e4m3fn,
    *,
    layout: str = "BNSD",
    out: Pair | None = None,
    backend: str | None = None,
    **kwargs: object,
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
        **kwargs: Ignored, with a warning.

    Returns:
        y, always [B, N, S, D], and float32 scales [B, N, ceil(S / block_size), ceil(D / 128)].

    Raises:
        ParametersInvalid: For a bad argument, before anything is written.
        BackendUnavailable: If a forced back end cannot serve the call.
    """
    if kwargs:
        _warn_of_ignored(", ".join(kwargs))
    arguments = (
        checks.as_tensor("input_tensor", input_tensor),
        as_block_size("block_size", block_size),
        codes.as_number(dst_type),
        checks.as_choice("layout", layout, _LAYOUTS),
        dispatch.as_backend_name(backend),
    )
    if out is None:
        results: Pair = _op(*arguments)
        return results
    out = as_pair(out)
    _into_op(*out, *arguments)
    return out


def _warn_of_ignored(names: str) -> None:
    warnings.warn(f"npu_ops.fa_block_quant_preprocess ignores {names}", stacklevel=3)


# A graph cannot hold a warning; marked so, it is given while torch.compile traces. The public mark,
# assume_constant_result, would import torch's compiler, and with it Triton.
vars(_warn_of_ignored)["_dynamo_marked_constant"] = True


def _preprocess(
    run: Run,
    out_codes: Tensor | None,
    out_scales: Tensor | None,
    x: Tensor,
    tokens: int,
    dst_type: int,
    layout: str,
    backend: str | None,
) -> Pair:
    layout = checks.as_choice("layout", layout, _LAYOUTS)
    check_layout("input_tensor", x, layout)
    checks.check_kind("input_tensor", x, DTYPES, x.device)
    tokens, dtype = as_block_size("block_size", tokens), codes.stored_dtype(dst_type)
    x = x if layout == "BNSD" else x.transpose(1, 2)

    y, scale = outputs(x, (out_codes, out_scales), dtype, scale_shape(x, tokens, _CHANNELS))
    rule = AscendRule(codes.FORMATS[dtype].largest)
    call = QuantiseCall(x, y, scale, block_in(x, tokens, _CHANNELS), rule)
    y, scale = library.filled(run("fa_block_quant_preprocess", call, backend), y, scale)
    return library.deliver(y, out_codes), library.deliver(scale, out_scales)


_NAME = "fa_block_quant_preprocess"
_ARGUMENTS = (
    'Tensor input_tensor, int block_size=128, int dst_type=24, str layout="BNSD", str? backend=None'
)
_op = library.register(_NAME, _ARGUMENTS, "(Tensor, Tensor)", _preprocess, outs=2)
_into_op = library.register_into(_NAME, OUT_SCHEMA, _ARGUMENTS, _preprocess)
