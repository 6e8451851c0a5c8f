"""A layer's lightning indexer on our ops: cache the new index keys, and select among all."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops._core import checks
from npu_ops.integrations.transformers import attachments, forwards
from npu_ops.integrations.transformers.families import Family
from npu_ops.integrations.transformers.latent_cache import LatentCache, LayerPages, Pass

_SCORES_AT_ONCE = 1 << 24


def forward(
    family: Family,
    indexer: Any,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None,
    cache: object = None,
    **options: Any,
) -> Any:
    """Runs when the module itself is called, for its hooks' sake. Best first, as stock is."""
    inputs = hidden_states, q_resid, position_embeddings
    if not isinstance(cache, LatentCache) or cache._scratch.filling is None:
        return forwards.original(indexer, *inputs, attention_mask, cache=cache, **options)
    tokens = slice(0, hidden_states.shape[1])
    shared, pages = cache._scratch.filling
    return select(indexer, family, shared, pages, tokens, *inputs, True)[:, :, 0]


def select(
    indexer: Any,
    family: Family,
    shared: Pass,
    pages: LayerPages,
    tokens: slice,
    hidden: Tensor,
    compressed_query: Tensor,
    rope: tuple[Tensor, Tensor],
    best_first: bool,
) -> Tensor:
    """Return [batch, tokens, 1, k] for some consecutive new tokens, whose inputs are given."""
    if (keys := pages.index_key) is None:
        checks.refuse("cache", "one made for this model", "one with no index keys for a layer")
    query, query_scale, weights = _prolog(
        indexer, family, pages, shared.slots[:, tokens], hidden, compressed_query, rope
    )
    ranges, holes, k = *shared.padding, indexer.index_topk
    ranges = None if ranges is None else ranges[:, tokens]

    def arguments(part: slice) -> dict[str, Any]:
        return {
            "query": query[:, part],
            "key": keys,
            "weights": weights[:, part],
            "query_scale": None if query_scale is None else query_scale[:, part],
            "key_scale": pages.index_scale,
            "key_ranges": None if ranges is None else ranges[:, part],
            **shared.paging(slice(0, tokens.start + part.stop)),
        }

    count = hidden.shape[1]
    if ranges is None or holes is None:
        indices: Tensor = npu_ops.lightning_indexer(
            **arguments(slice(0, count)), top_k=k, sorted=best_first
        )
        return indices

    parts, holes, step = [], holes[:, None, None], max(1, _SCORES_AT_ONCE // holes.numel())
    for start in range(0, count, step):
        part = slice(start, min(start + step, count))
        scores = npu_ops.lightning_indexer_scores(**arguments(part))
        scores = scores[..., : holes.shape[-1]].masked_fill_(holes, -torch.inf)
        indices = npu_ops.topk(scores, k, ranges[:, part, 1:], sorted=best_first)
        in_a_hole = holes.expand_as(scores).gather(-1, indices.long().clamp(min=0))
        parts.append(indices.masked_fill(in_a_hole, -1))
    return torch.cat(parts, 1)


def _prolog(
    indexer: Any,
    family: Family,
    pages: LayerPages,
    slots: Tensor,
    hidden: Tensor,
    compressed_query: Tensor,
    rope: tuple[Tensor, Tensor],
) -> tuple[Tensor, Tensor | None, Tensor]:
    keys, scales, norm = pages.index_key, pages.index_scale, indexer.k_norm
    assert keys is not None
    fused = (
        type(norm) is torch.nn.LayerNorm and attachments.is_stock(norm) and norm.bias is not None
    )
    query = indexer.wq_b(compressed_query).unflatten(-1, (indexer.n_heads, -1))
    key = indexer.wk(hidden) if fused else norm(indexer.wk(hidden))
    weights = indexer.weights_proj(hidden.to(indexer.weights_proj.weight.dtype))
    cos, sin = (x[..., : x.shape[-1] // 2].expand(len(hidden), -1, -1) for x in rope)
    prolog = partial(
        npu_ops.indexer_prolog,
        key=key,
        cos=cos,
        sin=sin,
        key_cache=keys,
        key_scale_cache=scales,
        interleaved=family.interleaved_index_rope,
        hadamard=scales is not None and indexer.head_dim.bit_count() == 1,
    )
    if fused:
        affine = {"norm_weight": norm.weight, "norm_bias": norm.bias, "eps": norm.eps}
        return prolog(query, weights=weights, slots=slots, **affine)

    # A query takes every step of a key but the norm, so the normalised key goes through as one.
    unused = key.new_zeros(indexer.head_dim)
    nowhere = torch.full_like(slots, -1)
    as_query = partial(prolog, norm_weight=unused, norm_bias=unused, slots=nowhere)
    new_keys, new_scales, _ = as_query(key[:, :, None], weights=weights[..., :1])
    npu_ops.write_cache(keys, slots.flatten(), new_keys.flatten(0, 1))
    if scales is not None and new_scales is not None:
        npu_ops.write_cache(scales, slots.flatten(), new_scales.flatten(0, 1).to(scales.dtype))
    return as_query(query, weights=weights)
