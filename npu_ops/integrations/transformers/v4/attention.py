"""A V4 layer's attention on our ops: cache the new rows, and attend to the window and entries."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops._core import checks
from npu_ops.integrations.transformers import attachments, limits
from npu_ops.integrations.transformers.v4 import compressor, indexer, window
from npu_ops.integrations.transformers.v4.cache import CompressedCache, Filling
from npu_ops.integrations.transformers.v4.norm import normalised
from npu_ops.integrations.transformers.v4.passes import Piece
from npu_ops.integrations.transformers.v4.rope import Rope
from npu_ops.integrations.transformers.v4.streams import Compressed

_ITEMS_AT_ONCE = 1 << 24  # a prompt goes through in pieces whose widest tensor is this large


@torch.compiler.disable  # type: ignore[untyped-decorator]
def forward(
    index_dtype: torch.dtype | None,
    module: Any,
    hidden_states: Tensor,
    position_embeddings: dict[str, tuple[Tensor, Tensor]],
    position_ids: Tensor,
    attention_mask: dict[str, Tensor | None] | None,
    cache: object = None,
    **options: Any,
) -> tuple[Tensor, None]:
    limits.check_options(module, options)
    old_name, masks = options.pop("past_key_values", None), attention_mask or {}
    cache, layer = old_name if cache is None else cache, module.layer_idx
    if cache is None:
        cache, layer = CompressedCache._for_one_call(module, hidden_states, index_dtype), 0
    if not isinstance(cache, CompressedCache):
        expected = "None or a CompressedCache, since the model is patched"
        checks.refuse("cache", expected, type(cache).__name__)
    if (counts := masks.get("compression")) is None and masks.get("sliding_attention") is not None:
        checks.refuse("attention_mask", "one of shape [batch, tokens]", "one for pairs of tokens")

    def run(filling: Filling) -> tuple[Tensor, None]:
        with torch.no_grad():
            kind = module.rope_layer_type
            rope = filling.shared.rope(kind, position_embeddings[kind])
            out = _Call(filling, cache, position_ids, options).run(hidden_states, rope)
        return limits.without_backward(out, hidden_states, module), None

    return cache._fill(module, layer, counts, hidden_states, run)


class _Call:
    """One layer's part of a forward pass. Tensors are [batch, tokens, ...]."""

    def __init__(
        self,
        filling: Filling,
        cache: CompressedCache,
        position_ids: Tensor,
        options: dict[str, Any],
    ) -> None:
        self.module, self.shared, self.kept = filling
        self._cache, self._position_ids, self._options = cache, position_ids, options
        own = self._compressor = self.module.compressor
        index = self._indexer = None if own is None else own.indexer
        # A module that has anything attached is called, and may edit what it returns.
        self._calls_compressor = not (own is None or _is_fused(own, compressor.can_fuse))
        self._calls_indexer = not (index is None or _is_fused(index, indexer.can_fuse))

    def run(self, hidden: Tensor, rope: Rope) -> Tensor:
        shared, tokens = self.shared, hidden.shape[1]
        compressed_query, recent = self._cache_tokens(hidden, rope)
        if tokens == 1 or (step := self._piece_size(hidden)) == tokens:
            return self._attend(shared.whole, recent, hidden, compressed_query, rope)
        outs = []
        for start in range(0, tokens, step):
            part = (piece := shared.piece(start, min(start + step, tokens))).tokens
            inputs = hidden[:, part], compressed_query[:, part], rope.part(part)
            outs.append(self._attend(piece, recent, *inputs))
        return torch.cat(outs, 1)

    def _cache_tokens(self, hidden: Tensor, rope: Rope) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Return the compressed query, and the window's pages and table."""
        module, shared, kept = self.module, self.shared, self.kept
        fused: list[tuple[Any, Compressed]] = []
        if kept.compressor is not None and not self._calls_compressor:
            fused.append((self._compressor, kept.compressor))
            if kept.indexer is not None and not self._calls_indexer:
                fused.append((self._indexer, kept.indexer))
        # Projections flush the CPU's caches, so they run together, and then the small ops do.
        low_rank, new = module.q_a_proj(hidden), module.kv_proj(hidden)
        projected = [compressor.project(part, hidden) for part, _ in fused]
        for (part, streams), projections in zip(fused, projected, strict=True):
            compressor.compress(part, streams, shared, *projections)
        compressed_query = normalised(module.q_a_norm, low_rank)
        new = rope.rotate_(normalised(module.kv_norm, new).unsqueeze(2))
        rows = shared.whole.pack(new).view(-1, 1, module.head_dim)
        return compressed_query, window.write(kept.window, shared, rows)

    def _piece_size(self, hidden: Tensor) -> int:
        module, (rows, tokens, _) = self.module, hidden.shape
        widest = module.num_heads * module.head_dim
        if self._indexer is not None:
            index = self._indexer
            widest = max(widest, index.num_heads * index.head_dim, index.index_topk)
        step = max(1, _ITEMS_AT_ONCE // (rows * widest))
        # Hooks and adapters must see the whole prompt in one call, as they do in the stock model.
        parts = (part for part in module.modules() if part is not module)
        return step if step < tokens and all(map(attachments.is_stock, parts)) else tokens

    def _attend(
        self,
        piece: Piece,
        recent: tuple[Tensor, Tensor],
        hidden: Tensor,
        compressed_query: Tensor,
        rope: Rope,
    ) -> Tensor:
        module, (pages, table) = self.module, recent
        leading, query = hidden.shape[:2], module.q_b_proj(compressed_query)
        sources = self._entries(piece, hidden, compressed_query, rope)
        query = query.view(*leading, -1, module.head_dim)
        query = rope.rotate_(normalised(module.q_b_norm, query, heads_first=True))
        edited = self._calls_compressor or self._calls_indexer  # so it may look ahead
        if edited or piece.has_short_windows(module.sliding_window):
            table = table.clamp(min=0)  # with indices, the op wants a page for every entry
            sources["window_indices"] = piece.window_indices(module.sliding_window)
        out = npu_ops.compressed_attention(
            piece.pack(query),
            pages,
            module.scaling,
            window_size=module.sliding_window,
            window_table=table,
            query_lens=piece.query_lens,
            key_lens=piece.key_lens,
            layout=piece.layout,
            causal=not edited,
            sinks=module.sinks,
            **sources,
        )
        out = rope.rotate_(piece.unpack(out), back=True)
        grouped = module.o_a_proj(out.view(*leading, module.config.o_groups, -1))
        projected: Tensor = module.o_b_proj(grouped.flatten(2))
        return projected

    def _entries(
        self, piece: Piece, hidden: Tensor, compressed_query: Tensor, rope: Rope
    ) -> dict[str, Any]:
        """Return the attention's arguments for its second source."""
        shared, kept = self.shared, self.kept
        if kept.compressor is None:
            return {}
        ratio, indices = self._compressor.compress_rate, None
        pages, table = kept.compressor.entries.pages, shared.table(kept.compressor.entries.group)
        if self._calls_compressor:
            entries, chosen = self._call(self._compressor, hidden, compressed_query)
            pages = entries.transpose(1, 2).to(pages.dtype)  # a page for each sequence
            table = torch.arange(len(pages), dtype=torch.int32, device=pages.device)[:, None]
            every = torch.arange(chosen.shape[-1], dtype=torch.int32, device=pages.device)
            indices = self._finished(every.where(chosen, -1), ratio)
        elif self._calls_indexer:
            chosen = self._call(self._indexer, hidden, compressed_query).sort().values
            chosen[..., 1:].masked_fill_(chosen.diff() == 0, -1)  # stock makes a mask of them
            indices = self._finished(chosen, ratio)
        elif kept.indexer is not None:
            # Any order will do: a CPU saves a sort by rising position, and a device by score.
            inputs = hidden, compressed_query, rope, not hidden.is_cpu
            indices = indexer.select(self._indexer, kept.indexer, shared, piece, *inputs)
        source = {"compressed": pages, "block_table": table, "compress_ratio": ratio}
        return source | {"indices": indices}

    def _call(self, part: Any, hidden: Tensor, compressed_query: Tensor) -> Any:
        inputs = hidden, compressed_query, self._position_ids, self.shared.counts
        return part(*inputs, self._cache, **self._options)

    def _finished(self, indices: Tensor, ratio: int) -> Tensor:
        """Put a module's [batch, tokens, k] in the ops' layout, with only entries that exist."""
        whole = self.shared.whole
        missing = (indices < 0) | (indices >= whole.key_lens[:, None, None] // ratio)
        return whole.pack(indices.masked_fill(missing, -1)[:, :, None])


def _is_fused(module: Any, can_fuse: Callable[[Any], bool]) -> bool:
    return attachments.is_stock(module) and can_fuse(module)
