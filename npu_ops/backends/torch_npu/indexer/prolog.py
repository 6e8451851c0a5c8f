"""The indexer's prolog, with the key as one more head. torch_npu has no such operator."""

import functools
import math

import torch
from torch import Tensor

from npu_ops._core.constraints import Sizes, first_reason, unsupported
from npu_ops.backends.interface import kernel
from npu_ops.backends.reference.indexer.prolog import rope
from npu_ops.backends.reference.kv_cache.codec import butterflies
from npu_ops.backends.torch_npu import kv_cache, scatter
from npu_ops.formats.fp8 import as_indexable
from npu_ops.ops.indexer.calls import PROLOG_OPTIONS, PrologCall

_TRANSFORMED_WIDTHS = Sizes(2048)  # its matrix is kept


def _unsupported_reason(call: PrologCall) -> str | None:
    width = call.query.shape[2]
    return first_reason(
        unsupported("query's channels", width, _TRANSFORMED_WIDTHS) if call.hadamard else None,
        scatter.unsupported_caches(call.key_cache, call.key_scale_cache),
    )


@kernel(
    "indexer_prolog",
    supports=PROLOG_OPTIONS,
    unsupported_reason=_unsupported_reason,
    is_fallback=lambda _: True,
)
def run(call: PrologCall) -> None:
    tokens, heads, width = call.query.shape
    if tokens == 0:
        return
    weight, bias = call.norm_weight.float(), call.norm_bias.float()
    key = torch.layer_norm(call.key.float(), [width], weight, bias, call.eps)
    x = torch.cat([call.query, key[:, None]], 1)
    x = _with_rope_and_hadamard(x, call) if call.hadamard else _with_rope(x, call)

    if call.key_scale_cache is None or call.query_scale is None:
        scatter.write(call.slots, (call.key_cache, x[:, heads:].to(call.key_cache.dtype)))
    else:
        x, scales = kv_cache.quantised(x, call.key_cache.dtype, 1, call.power_of_two)
        key_scales = scales[:, heads:].to(call.key_scale_cache.dtype)
        scatter.write(
            call.slots, (call.key_cache, x[:, heads:]), (call.key_scale_cache, key_scales)
        )
        call.query_scale.copy_(scales[:, :heads, 0])
    as_indexable(call.query_out).copy_(as_indexable(x)[:, :heads])
    torch.mul(call.weights.float(), (heads * width) ** -0.5, out=call.weights_out)


def _split(x: Tensor, pairs: int, rope_last: bool) -> tuple[Tensor, Tensor]:
    """Return the channels that take rope, and the rest."""
    edge = x.shape[-1] - 2 * pairs if rope_last else 2 * pairs
    return (x[..., edge:], x[..., :edge]) if rope_last else (x[..., :edge], x[..., edge:])


def _with_rope(x: Tensor, call: PrologCall) -> Tensor:
    cos, sin, pairs = call.cos[:, None], call.sin[:, None], call.cos.shape[1]
    if pairs == 0:
        return x
    roped, rest = _split(x, pairs, call.rope_last)
    a, b = (roped[..., ::2], roped[..., 1::2]) if call.interleaved else roped.chunk(2, -1)
    with_rope = [(a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin)]
    if call.interleaved:
        with_rope = [torch.stack(with_rope, -1).flatten(-2)]
    return torch.cat([rest, *with_rope] if call.rope_last else [*with_rope, rest], -1)


def _with_rope_and_hadamard(x: Tensor, call: PrologCall) -> Tensor:
    """Rope's swaps, signs and sums are linear, so the product with the matrix does those too."""
    width, pairs = x.shape[2], call.cos.shape[1]
    if pairs:
        roped, rest = _split(x, pairs, call.rope_last)
        paired = roped.unflatten(-1, (pairs, 2) if call.interleaved else (2, pairs))
        axis = 3 if call.interleaved else 2
        factors = (each[:, None].unsqueeze(axis) for each in (call.cos, call.sin))
        x = torch.cat([*((paired * each).flatten(-2) for each in factors), rest], -1)
    return x @ _matrix(width, pairs, call.interleaved, call.rope_last, call.device)


def hadamard_matrix(width: int, device: torch.device) -> Tensor:
    return _matrix(width, 0, False, False, device)


@functools.cache  # a copy to a device waits for it
def _matrix(
    width: int, pairs: int, interleaved: bool, rope_last: bool, device: torch.device
) -> Tensor:
    """Its rows are for the roped channels times cos, those times sin, and the other channels."""
    roped, rest = _split(torch.eye(width, dtype=torch.float32, device="cpu"), pairs, rope_last)
    zeros = roped.new_zeros(pairs)
    quarter_turn = rope(roped, zeros, zeros + 1, interleaved)
    rows = torch.cat([roped, -quarter_turn, rest], 1).T
    return (butterflies(rows) / math.sqrt(width)).contiguous().to(device)
