"""A layer's attention on our ops: select from the index keys, then absorbed MLA on the latents."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.models.deepseek_v32.modeling_deepseek_v32 import apply_rotary_pos_emb_interleave

import npu_ops
from npu_ops import checks
from npu_ops.integrations.transformers.families import Family
from npu_ops.integrations.transformers.latent_cache import LatentCache, LayerPages, Pass

_ITEMS_AT_ONCE = 1 << 24  # a prompt goes through in pieces whose widest tensor is this large


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, out: Tensor, *sources: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("npu_ops' attention is for inference: unpatch the model to train it")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def forward(
    module: Any,
    family: Family,
    index_dtype: torch.dtype | None,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None,
    cache: object = None,
    position_ids: Tensor | None = None,
    prev_topk_indices: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor | None, ...]:
    cache, layer = options.get("past_key_values") if cache is None else cache, module.layer_idx
    if cache is None:
        cache, layer = LatentCache._for_one_call(module, index_dtype), 0
    if not isinstance(cache, LatentCache):
        checks.refuse(
            "cache", "None or a LatentCache, since the model is patched", type(cache).__name__
        )
    if module.indexer is None and prev_topk_indices is None:
        checks.refuse("prev_topk_indices", "a selection, since this layer has no indexer", None)

    rows, tokens, _ = hidden_states.shape
    with torch.no_grad(), cache._filling(layer, attention_mask, rows, tokens) as (shared, pages):
        widest = max(module.num_heads * module.kv_lora_rank, module.config.index_topk)
        if shared.padding.holes is not None:
            widest = max(widest, shared.first + tokens)
        step, up = max(1, _ITEMS_AT_ONCE // (rows * widest)), _up_projection(module, pages.latent)
        outs, selections = [], []
        for start in range(0, tokens, step):
            piece = _Piece(
                shared,
                pages,
                slice(start, min(start + step, tokens)),
                hidden_states,
                position_embeddings,
            )
            compressed_query = module.q_a_layernorm(module.q_a_proj(piece.hidden))
            if module.indexer is not None:
                indices = piece.select(module.indexer, family, compressed_query)
            elif prev_topk_indices is not None:
                indices = prev_topk_indices[:, piece.tokens, None]
            outs.append(piece.attend(module, up, compressed_query, indices))
            if family.shares_top_k:
                selections.append(indices[:, :, 0])
    out = _joined(outs)
    if torch.is_grad_enabled():
        out = _NoBackward.apply(out, hidden_states, *module.parameters())  # type: ignore[no-untyped-call]
    return (out, None, _joined(selections)) if family.shares_top_k else (out, None)


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)


def _up_projection(module: Any, latents: Tensor) -> Tensor:
    """Return kv_b_proj's matrix as [heads, key and value channels, latent channels]."""
    projection = module.kv_b_proj
    if type(projection) is torch.nn.Linear and type(projection.weight) is torch.nn.Parameter:
        matrix: Tensor = projection.weight
    else:  # quantised, or with an adapter: only it knows its matrix
        matrix = projection(
            torch.eye(module.kv_lora_rank, dtype=latents.dtype, device=latents.device)
        ).T
    return matrix.view(module.num_heads, -1, module.kv_lora_rank)


class _Piece:
    """Some consecutive new tokens of every row. Tensors are [batch, tokens, ...]."""

    def __init__(
        self,
        shared: Pass,
        pages: LayerPages,
        tokens: slice,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
    ) -> None:
        self.tokens, self.hidden = tokens, hidden_states[:, tokens]
        rows = len(self.hidden)
        self._cos, self._sin = (x[:, tokens].expand(rows, -1, -1) for x in position_embeddings)
        self._pages, self._padding, self._slots = pages, shared.padding, shared.slots[:, tokens]
        key_lens = shared.table.new_full((rows,), shared.first + tokens.stop)
        self._paged: dict[str, Any] = {"block_table": shared.table, "key_lens": key_lens}

    def select(self, indexer: Any, family: Family, compressed_query: Tensor) -> Tensor:
        keys, scales, norm = self._pages.index_key, self._pages.index_scale, indexer.k_norm
        if keys is None:
            checks.refuse("cache", "one made for this model", "one with no index keys for a layer")
        pairs = self._cos.shape[-1] // 2
        query, query_scale, weights = npu_ops.indexer_prolog(
            indexer.wq_b(compressed_query).unflatten(-1, (indexer.n_heads, -1)),
            indexer.wk(self.hidden),
            indexer.weights_proj(self.hidden.to(indexer.weights_proj.weight.dtype)),
            self._cos[..., :pairs],
            self._sin[..., :pairs],
            norm.weight,
            norm.bias,
            keys,
            scales,
            self._slots,
            eps=norm.eps,
            interleaved=family.interleaved_index_rope,
            hadamard=scales is not None and indexer.head_dim.bit_count() == 1,
        )
        inputs: dict[str, Any] = {"query_scale": query_scale, "key_scale": scales, **self._paged}
        ranges, holes, k = *self._padding, indexer.index_topk
        if ranges is not None:
            inputs["key_ranges"] = ranges = ranges[:, self.tokens]
        if ranges is None or holes is None:
            # Any order will do: a CPU saves a sort by rising position, and a device by score.
            indices: Tensor = npu_ops.lightning_indexer(
                query, keys, weights, top_k=k, sorted=not keys.is_cpu, **inputs
            )
            return indices

        holes = holes[:, None, None]
        scores = npu_ops.lightning_indexer_scores(query, keys, weights, **inputs)
        scores = scores[..., : holes.shape[-1]].masked_fill_(holes, -torch.inf)
        indices = npu_ops.topk(scores, k, ranges[..., 1:], sorted=False)
        return indices.masked_fill(
            holes.expand_as(scores).gather(-1, indices.long().clamp(min=0)), -1
        )

    def attend(self, module: Any, up: Tensor, compressed_query: Tensor, indices: Tensor) -> Tensor:
        latents, ropes = self._pages.latent, self._pages.rope
        nope, rope = module.qk_nope_head_dim, module.qk_rope_head_dim
        query = module.q_b_proj(compressed_query).unflatten(-1, (module.num_heads, -1))
        compressed = module.kv_a_proj_with_mqa(self.hidden)[:, :, None]
        query_rope, key_rope = apply_rotary_pos_emb_interleave(
            query[..., nope:], compressed[..., -rope:], self._cos, self._sin, unsqueeze_dim=2
        )
        slots = self._slots.flatten()
        for pages, rows in (
            (latents, module.kv_a_layernorm(compressed[..., :-rope])),
            (ropes, key_rope),
        ):
            npu_ops.write_cache(pages, slots, rows.flatten(0, 1).to(pages.dtype))

        out = npu_ops.sparse_attention(
            _by_head(query[..., :nope], up[:, :nope]),
            latents,
            latents,
            indices,
            module.scaling,
            query_rope=query_rope,
            key_rope=ropes,
            **self._paged,
        )
        projected: Tensor = module.o_proj(_by_head(out, up[:, nope:].mT).flatten(2))
        return projected


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[batch, tokens, heads, m] x [heads, m, n] -> [batch, tokens, heads, n]."""
    product = torch.bmm(x.flatten(0, 1).transpose(0, 1), matrices)
    return product.transpose(0, 1).view(*x.shape[:3], -1)
