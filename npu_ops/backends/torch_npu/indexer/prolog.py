"""The indexer's prolog, with the key as one more head. torch_npu has no such operator."""

import functools
import math

import torch
from torch import Tensor

from npu_ops._core.constraints import Sizes, first_reason, unsupported
from npu_ops.backends.interface import kernel
from npu_ops.backends.reference.kv_cache.codec import butterflies
from npu_ops.backends.torch_npu import kv_cache
from npu_ops.formats.fp8 import as_indexable
from npu_ops.ops.indexer.calls import PROLOG_OPTIONS, PrologCall

_TRANSFORMED_WIDTHS = Sizes(2048)  # its matrix is kept


def _unsupported_reason(call: PrologCall) -> str | None:
    width = call.query.shape[2]
    return first_reason(
        unsupported("query's channels", width, _TRANSFORMED_WIDTHS) if call.hadamard else None,
        kv_cache.unsupported_caches(call.key_cache, call.key_scale_cache),
    )


@functools.cache  # a copy to a device waits for it
def _hadamard(width: int, device: torch.device) -> Tensor:
    identity = torch.eye(width, dtype=torch.float32, device="cpu")
    return (butterflies(identity) / math.sqrt(width)).to(device)


@kernel("indexer_prolog", supports=PROLOG_OPTIONS, unsupported_reason=_unsupported_reason)
def run(call: PrologCall) -> None:
    tokens, heads, width = call.query.shape
    if tokens == 0:
        return
    weight, bias = call.norm_weight.float(), call.norm_bias.float()
    key = torch.layer_norm(call.key.float(), [width], weight, bias, call.eps)
    x = _with_rope(torch.cat([call.query, key[:, None]], 1), call)
    if call.hadamard:
        x = x @ _hadamard(width, call.device)

    if call.key_scale_cache is None or call.query_scale is None:
        kv_cache.write(call.slots, (call.key_cache, x[:, heads:].to(call.key_cache.dtype)))
    else:
        x, scales = kv_cache.quantised(x, call.key_cache.dtype, 1, call.power_of_two)
        key_scales = scales[:, heads:].to(call.key_scale_cache.dtype)
        kv_cache.write(
            call.slots, (call.key_cache, x[:, heads:]), (call.key_scale_cache, key_scales)
        )
        call.query_scale.copy_(scales[:, :heads, 0])
    as_indexable(call.query_out).copy_(as_indexable(x)[:, :heads])
    torch.mul(call.weights.float(), (heads * width) ** -0.5, out=call.weights_out)


def _with_rope(x: Tensor, call: PrologCall) -> Tensor:
    cos, sin, pairs = call.cos[:, None], call.sin[:, None], call.cos.shape[1]
    if pairs == 0:
        return x
    first = x.shape[2] - 2 * pairs if call.rope_last else 0
    before, roped, after = x.split([first, 2 * pairs, x.shape[2] - first - 2 * pairs], -1)
    a, b = (roped[..., ::2], roped[..., 1::2]) if call.interleaved else roped.chunk(2, -1)
    turned = [(a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin)]
    if call.interleaved:
        turned = [torch.stack(turned, -1).flatten(-2)]
    return torch.cat([each for each in (before, *turned, after) if each.shape[2]], -1)
