"""Attention for a kv_b_proj that cannot be folded away: it is called on the whole history."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from npu_ops.integrations.transformers.latent_cache import LayerPages, Pass

_PAIRS_AT_ONCE = 1 << 24


def attend(
    module: Any, part: Pass, pages: LayerPages, query: Tensor, indices: Tensor, sinks: Tensor | None
) -> Tensor:
    """Attend under a mask as the stock model does, and return [batch, tokens, heads, channels].

    That also rounds as it does, which quantised activations in the next layer would magnify.
    """
    window = getattr(module, "sliding_window", None)
    start, end = max(0, part.first + 1 - window) if window else 0, part.first + query.shape[1]
    page, row = divmod(start, pages.latent.shape[1])
    length, table, indices = end - start, part.table[:, page:].long(), indices - start
    caches = pages.latent, pages.latent[..., :0]
    if module.qk_rope_head_dim and pages.rope is not None:
        caches = pages.latent, pages.rope
    key, value = module.expand_kv(
        *(x[table].flatten(1, 2)[:, None, row : row + length, 0].contiguous() for x in caches)
    )
    if sinks is not None:  # a sink is one more key, of zeros, whose logit comes from the mask
        key, value = (pad(x, (0, 0, 0, 1)) for x in (key, value))
    masks = len(query) * (1 if sinks is None else len(sinks))
    outs, step = [], max(1, _PAIRS_AT_ONCE // (masks * length))
    for queries, chosen in zip(query.split(step, 1), indices.split(step, 1), strict=True):
        seen = _as_mask(chosen.transpose(1, 2), length)
        mask = seen if sinks is None else _with_sinks(seen, sinks).to(key.dtype)
        inputs = queries.transpose(1, 2).to(key.dtype), key, value, mask
        out = scaled_dot_product_attention(*inputs, scale=module.scaling)
        outs.append(out.where(seen.any(-1, keepdim=True), 0).transpose(1, 2))
    return torch.cat(outs, 1)


def _as_mask(indices: Tensor, length: int) -> Tensor:
    mask = indices.new_zeros(*indices.shape[:-1], length + 2, dtype=torch.bool)
    return mask.scatter_(-1, indices.long().clamp(-1, length) + 1, True)[..., 1:-1].contiguous()


def _with_sinks(seen: Tensor, sinks: Tensor) -> Tensor:
    rows, _, tokens, _ = seen.shape
    last = sinks[:, None, None].expand(rows, -1, tokens, 1)
    return torch.cat([torch.where(seen, 0, -torch.inf).expand(-1, len(sinks), -1, -1), last], -1)
