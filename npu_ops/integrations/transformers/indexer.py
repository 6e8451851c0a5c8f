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


def forward(family: Family, indexer: Any, *given: Any, **named: Any) -> Any:
    """Runs when the module itself is called, for its hooks' sake. Best first, as stock is."""
    inputs = forwards.by_name(indexer, given) | named
    cache = inputs.get("cache")
    if not isinstance(cache, LatentCache) or cache._scratch.filling is None:
        return forwards.original(indexer, *given, **named)
    return select(indexer, family, *cache._scratch.filling, inputs, True)[:, :, 0]


def select(
    indexer: Any,
    family: Family,
    shared: Pass,
    pages: LayerPages,
    inputs: dict[str, Any],
    best_first: bool,
) -> Tensor:
    """Return [batch, tokens, 1, k] for a pass's tokens. `inputs` are the module's, by name."""
    if (keys := pages.index_key) is None:
        checks.refuse("cache", "one made for this model", "one with no index keys for a layer")
    query, query_scale, weights = _prolog(indexer, family, pages, shared.slots, inputs)
    (ranges, holes), k = shared.padding, indexer.index_topk
    history: dict[str, Any] = {"key": keys, "key_scale": pages.index_scale}
    history["block_table"] = shared.table
    own: dict[str, Any] = {"query": query, "query_scale": query_scale, "weights": weights}
    own["key_ranges"] = ranges
    if ranges is None or holes is None:
        indices: Tensor = npu_ops.lightning_indexer(
            **history, **own, key_lens=shared.key_lens, top_k=k, sorted=best_first
        )
        return indices

    parts, holes, step = [], holes[:, None, None], max(1, _SCORES_AT_ONCE // holes.numel())
    for start in range(0, count := query.shape[1], step):
        part = slice(start, min(start + step, count))
        some = {name: x[:, part] for name, x in own.items() if x is not None}
        key_lens = shared.of(part).key_lens
        scores = npu_ops.lightning_indexer_scores(**history, **some, key_lens=key_lens)
        scores = scores[..., : holes.shape[-1]].masked_fill_(holes, -torch.inf)
        indices = npu_ops.topk(scores, k, ranges[:, part, 1:], sorted=best_first)
        in_a_hole = holes.expand_as(scores).gather(-1, indices.long().clamp(min=0))
        parts.append(indices.masked_fill(in_a_hole, -1))
    return torch.cat(parts, 1)


def _query(indexer: Any, family: Family, inputs: dict[str, Any]) -> Any:
    hidden = inputs["hidden_states"]
    shape = *hidden.shape[:2], indexer.n_heads, -1
    if not family.scales_by_position:
        return indexer.wq_b(inputs["q_resid"]).view(shape)
    query = indexer.wq_b(indexer.q_input_norm(hidden)).view(shape)
    return indexer.softmax_scaling(query, inputs["position_ids"], head_dim_first=False)


def _prolog(
    indexer: Any, family: Family, pages: LayerPages, slots: Tensor, inputs: dict[str, Any]
) -> tuple[Tensor, Tensor | None, Tensor]:
    keys, scales, norm = pages.index_key, pages.index_scale, indexer.k_norm
    assert keys is not None
    fused = (
        type(norm) is torch.nn.LayerNorm and attachments.is_stock(norm) and norm.bias is not None
    )
    hidden, weigh = inputs["hidden_states"], indexer.weights_proj
    query, key = _query(indexer, family, inputs), indexer.wk(hidden)
    if not fused:  # some families keep the norm in float32
        key = norm(key.to(next(norm.parameters(), key).dtype))
    weights = weigh(hidden.to(weigh.weight.dtype))
    pairs = indexer.qk_rope_head_dim // 2 if not family.shares_latents or indexer.use_rope else 0
    cos, sin = (x[..., :pairs].expand(len(hidden), -1, -1) for x in inputs["position_embeddings"])
    prolog = partial(
        npu_ops.indexer_prolog,
        key=key,
        cos=cos,
        sin=sin,
        key_cache=keys,
        key_scale_cache=scales,
        interleaved=family.interleaved_index_rope,
        rope_last=family.index_rope_last,
        hadamard=scales is not None and indexer.head_dim.bit_count() == 1,
    )
    if fused:
        affine = {"norm_weight": norm.weight, "norm_bias": norm.bias}
        return prolog(query, weights=weights, slots=slots, eps=norm.eps, **affine)

    # A query takes every step of a key but the norm, so the normalised key goes through as one.
    unused = key.new_zeros(indexer.head_dim)
    nowhere = torch.full_like(slots, -1)
    as_query = partial(prolog, norm_weight=unused, norm_bias=unused, slots=nowhere)
    new_keys, new_scales, _ = as_query(key[:, :, None], weights=weights[..., :1])
    npu_ops.write_cache(keys, slots.flatten(), new_keys.flatten(0, 1))
    if scales is not None and new_scales is not None:
        npu_ops.write_cache(scales, slots.flatten(), new_scales.flatten(0, 1).to(scales.dtype))
    return as_query(query, weights=weights)
