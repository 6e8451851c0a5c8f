"""DeepSeek-V4's four residual streams: their mix into a block's input, and its output's return."""

from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.compat.device.operators.arguments import BFLOAT16, FLOAT32, FLOATS, expect, one_of
from npu_ops.compat.device.operators.declaration import A3_A5, operator

_STREAMS = 4
_MIXES = (2 + _STREAMS) * _STREAMS
_PRE = """(Tensor x, Tensor hc_fn, Tensor hc_scale, Tensor hc_base, int hc_mult,
int hc_sinkhorn_iters, float norm_eps, float hc_eps) -> (Tensor out0, Tensor out1, Tensor out2)"""
_POST = "npu_hc_post(Tensor x, Tensor residual, Tensor post, Tensor comb)"


@operator(
    f"_C_ascend::npu_hc_pre_v2{_PRE}",
    modes="""It mixes four streams of 4096 or 7168 channels into one, and returns the gates and the
    Sinkhorn matrix that `npu_hc_post` takes.""",
    source="vllm-ascend's binding and caller.",
)
@operator(
    f"_C_ascend::npu_hc_pre{_PRE}",
    modes="It gives the results of `npu_hc_pre_v2`.",
    source="vllm-ascend's binding.",
)
@operator(
    """custom::npu_hc_pre(Tensor x, Tensor hc_fn, Tensor hc_scale, Tensor hc_base, *, int hc_mult=4,
    int hc_sinkhorn_iters=20, float norm_eps=1e-6, float hc_eps=1e-6)
    -> (Tensor, Tensor, Tensor)""",
    chips=A3_A5,
    modes="It is `_C_ascend::npu_hc_pre_v2`.",
    source="cann-recipes-infer's binding and page.",
)
def npu_hc_pre(
    x: Tensor,
    hc_fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    hc_mult: int,
    hc_sinkhorn_iters: int,
    norm_eps: float,
    hc_eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    one_of("hc_mult", hc_mult, (_STREAMS,))
    checks.check_between("hc_sinkhorn_iters", hc_sinkhorn_iters, 1)
    checks.check_size("x", x.ndim, 3, 4, "dimensions")
    width = expect("x", x, (*"BS"[: x.ndim - 2], _STREAMS, "D"), BFLOAT16).shape[-1]
    one_of("x's channels", width, (4096, 7168))
    expect("hc_fn", hc_fn, (_MIXES, _STREAMS * width), FLOAT32)
    expect("hc_scale", hc_scale, (3,), FLOAT32)
    expect("hc_base", hc_base, (_MIXES,), FLOAT32)

    streams, sizes = x.float(), [_STREAMS, _STREAMS, _STREAMS**2]
    flat = streams.flatten(-2)
    mean_square = torch.linalg.vector_norm(flat, dim=-1, keepdim=True).square() / flat.shape[-1]
    mixes = flat @ hc_fn.T * (mean_square + norm_eps).rsqrt()
    parts = zip(mixes.split(sizes, -1), hc_scale, hc_base.split(sizes), strict=True)
    inward, outward, across = (mix * scale + base for mix, scale, base in parts)
    across = across.unflatten(-1, (_STREAMS, _STREAMS)).softmax(-1) + hc_eps
    # The softmax stands for the first round's division by the rows' sums.
    for axis in [-2, *[-1, -2] * (hc_sinkhorn_iters - 1)]:
        across = across / (across.sum(axis, keepdim=True) + hc_eps)
    mixed = (inward.sigmoid() + hc_eps)[..., None, :] @ streams
    return mixed[..., 0, :].to(x.dtype), 2 * outward.sigmoid(), across


@operator(
    f"custom::{_POST} -> Tensor",
    chips=A3_A5,
    modes="It is `_C_ascend::npu_hc_post`, and also takes tokens with no batch axis.",
    source="cann-recipes-infer's binding and page.",
)
def npu_hc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    checks.check_size("x", x.ndim, 2, 3, "dimensions")
    one_of("x", x.dtype, FLOATS)
    *tokens, width = x.shape
    streams = expect("residual", residual, (*tokens, "streams", width), (x.dtype,)).shape[-2]
    expect("post", post, (*tokens, streams), FLOATS)
    expect("comb", comb, (*tokens, streams, streams), (post.dtype,))
    mixed = comb.float().mT @ residual.float()
    return mixed.addcmul_(post.float()[..., None], x.float()[..., None, :]).to(x.dtype)


@operator(
    f"_C_ascend::{_POST} -> (Tensor out)",
    modes="It mixes the streams by `comb`, and adds `x` to each by its gate in `post`.",
    source="vllm-ascend's binding, and cann-recipes-infer's page.",
)
def batched_hc_post(**given: Any) -> Tensor:
    checks.check_rank("x", given["x"], 3, "[B, S, D]")
    return npu_hc_post(**given)
