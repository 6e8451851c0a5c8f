"""The indexer's prolog: LayerNorm, rope, a Hadamard transform and quantisation."""

import torch
from torch import Tensor

from npu_ops.backends.interface import kernel
from npu_ops.backends.reference.kv_cache.codec import butterflies
from npu_ops.backends.reference.kv_cache.write import quantised, write
from npu_ops.ops.indexer.calls import PROLOG_OPTIONS, PrologCall
from npu_ops.ops.kv_cache.calls import WriteCall


def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate each pair of x's channels. `cos` and `sin` have one entry a pair."""
    pairs, axis = cos.shape[-1], -1 if interleaved else -2
    a, b = x.unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2)


@kernel("indexer_prolog", supports=PROLOG_OPTIONS)
def prolog(call: PrologCall) -> None:
    _, heads, width = call.query.shape
    cos, sin = call.cos.float()[:, None], call.sin.float()[:, None]
    first = width - 2 * cos.shape[-1] if call.rope_last else 0
    end = first + 2 * cos.shape[-1]

    def rotated(x: Tensor) -> Tensor:
        with_rope = rope(x[..., first:end], cos, sin, call.interleaved)
        x = torch.cat([x[..., :first], with_rope, x[..., end:]], -1)
        return butterflies(x) * width**-0.5 if call.hadamard else x

    weight, bias = call.norm_weight.float(), call.norm_bias.float()
    key = torch.layer_norm(call.key.float(), [width], weight, bias, call.eps)[:, None]
    write(
        WriteCall(call.key_cache, call.slots, rotated(key), call.key_scale_cache, call.power_of_two)
    )

    query = rotated(call.query.float())
    if call.query_scale is not None:
        query, scales = quantised(query, call.query_out.dtype, 1, call.power_of_two)
        call.query_scale.copy_(scales[..., 0])
    call.query_out.copy_(query)
    call.weights_out.copy_(call.weights.float() * (heads * width) ** -0.5)
