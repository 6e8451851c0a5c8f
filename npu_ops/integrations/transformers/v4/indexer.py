"""V4's indexer on our ops: compress the new index keys, and select among all."""

from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops.integrations.transformers import attachments, forwards
from npu_ops.integrations.transformers.v4 import compressor
from npu_ops.integrations.transformers.v4.cache import CompressedCache
from npu_ops.integrations.transformers.v4.passes import Pass, Piece
from npu_ops.integrations.transformers.v4.rope import Rope
from npu_ops.integrations.transformers.v4.streams import Compressed


def can_fuse(indexer: Any) -> bool:
    return compressor.can_fuse(indexer) and attachments.is_stock(indexer.scorer)


def forward(
    indexer: Any,
    hidden_states: Tensor,
    q_residual: Tensor,
    position_ids: Tensor,
    attention_mask: Tensor,
    cache: object = None,
    **options: Any,
) -> Any:
    """Runs when the module itself is called, for its hooks' sake. Best first, as stock is."""
    filling = cache._scratch.filling if isinstance(cache, CompressedCache) else None
    if filling is None or filling.kept.indexer is None or not can_fuse(indexer):
        inputs = hidden_states, q_residual, position_ids, attention_mask
        return forwards.original(indexer, *inputs, cache=cache, **options)
    kept, shared = filling.kept.indexer, filling.shared
    rope = Rope.of(*indexer.rotary_emb(hidden_states, position_ids, layer_type="compress"))
    compressor.compress(indexer, kept, shared, *compressor.project(indexer, hidden_states))
    indices = select(indexer, kept, shared, shared.whole, hidden_states, q_residual, rope, True)
    most = -(-(shared.span.first + shared.span.tokens) // indexer.compress_rate)
    return shared.whole.unpack(indices, -1)[:, :, 0, :most].long()


def select(
    indexer: Any,
    kept: Compressed,
    shared: Pass,
    piece: Piece,
    hidden: Tensor,
    compressed_query: Tensor,
    rope: Rope,
    best_first: bool,
) -> Tensor:
    """Return a piece's selection in its layout. Its keys must be in the cache already."""
    keys, scales, width = kept.entries.pages, kept.scale_pages, indexer.head_dim
    (rows, tokens, _), (cos, sin, _) = hidden.shape, rope
    weights = piece.pack(indexer.scorer.weights_proj(hidden))
    query = piece.pack(indexer.q_b_proj(compressed_query).reshape(rows, tokens, -1, width))
    if cos.shape[0] != rows:
        cos, sin = cos.expand(rows, -1, -1), sin.expand(rows, -1, -1)

    # The prolog serves for the queries alone: its key has no slot.
    is_mxfp4, unused = keys.dtype == torch.uint8, indexer.kv_norm.weight
    caches = (cos.new_empty(1, 1, 1, width), None) if is_mxfp4 else (keys, scales)
    query, query_scale, weights = npu_ops.indexer_prolog(
        query,
        query.select(-2, 0),
        weights,
        piece.pack(cos),
        piece.pack(sin),
        unused,
        unused,
        *caches,
        piece.no_slots,
        interleaved=True,
        rope_last=True,
        hadamard=kept.takes_hadamard(width),
    )
    if is_mxfp4:
        query, query_scale = npu_ops.mxfp4_quant(query)
    return npu_ops.lightning_indexer(
        query,
        keys,
        weights,
        query_scale=query_scale,
        key_scale=scales,
        query_lens=piece.query_lens,
        key_lens=piece.key_lens,
        block_table=shared.table(kept.entries.group),
        layout=piece.layout,
        top_k=indexer.index_topk,
        sorted=best_first,
        compress_ratio=indexer.compress_rate,
    )
