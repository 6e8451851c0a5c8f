"""A layer's attention on our ops: cache the new latents, and attend to the selected ones."""

import warnings
from collections.abc import Sequence
from functools import cache as once
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import npu_ops
from npu_ops._core import checks
from npu_ops.integrations.transformers import (
    absorbed,
    attachments,
    expanded,
    indexer,
    latents,
    limits,
    windows,
)
from npu_ops.integrations.transformers.families import Family
from npu_ops.integrations.transformers.latent_cache import LatentCache, LayerPages, Pass

_ITEMS_AT_ONCE = 1 << 24  # a prompt goes through in pieces whose widest tensor is this large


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
    limits.check_options(module, options)
    old_name = options.pop("past_key_values", None)
    cache, layer = old_name if cache is None else cache, module.layer_idx
    if cache is None:
        cache, layer = LatentCache._for_one_call(module, hidden_states.device, index_dtype), 0
    if not isinstance(cache, LatentCache):
        expected = "None or a LatentCache, since the model is patched"
        checks.refuse("cache", expected, type(cache).__name__)
    if family.shares_top_k and module.indexer is None and prev_topk_indices is None:
        checks.refuse("prev_topk_indices", "a selection, since this layer has no indexer", None)
    inputs = _Inputs(hidden_states, position_embeddings, position_ids)

    def run(shared: Pass, pages: LayerPages) -> tuple[Tensor | None, ...]:
        with torch.no_grad():
            call = _Call(module, family, cache, shared, pages, attention_mask, options)
            out, selection = call.run(inputs, prev_topk_indices)
        out = limits.without_backward(out, hidden_states, module)
        return (out, None, selection) if family.shares_top_k else (out, None)

    return cache._fill(layer, attention_mask, hidden_states, run)


class _Inputs(NamedTuple):
    """Each tensor is [batch, tokens, ...]."""

    hidden: Tensor
    rope: tuple[Tensor, Tensor]
    positions: Tensor | None

    def of(self, tokens: slice) -> "_Inputs":
        hidden, (cos, sin), positions = self
        positions = None if positions is None else positions[..., tokens]
        return _Inputs(hidden[:, tokens], (cos[:, tokens], sin[:, tokens]), positions)


class _Call:
    """One layer's part of a forward pass. Tensors are [batch, tokens, ...]."""

    def __init__(
        self,
        module: Any,
        family: Family,
        cache: LatentCache,
        shared: Pass,
        pages: LayerPages,
        mask: Tensor | None,
        options: dict[str, Any],
    ) -> None:
        if family.shares_latents:
            pages = _share_latents(module, pages, options.pop("shared_kv_states"))
        self.module, self.family, self.shared, self.pages = module, family, shared, pages
        self._cache, self._mask, self._options = cache, mask, options
        self._up = _up_projection(module, pages.latent)
        self._indexer = module.indexer
        self._stock_indexer = self._indexer is None or attachments.is_stock(self._indexer)

    def run(self, inputs: _Inputs, given: Tensor | None) -> tuple[Tensor, Tensor | None]:
        scratch, (rows, tokens, _) = self._cache._scratch, inputs.hidden.shape
        if self._indexer is None and self.family.shares_top_k:
            edited = given is not scratch.own_selection
        else:
            edited, given = not self._stock_indexer, None
        step = tokens if tokens == 1 or edited else self._tokens_at_once(rows, tokens)
        if step >= tokens:
            out, selection = self._piece(self.shared, inputs, given, edited)
        else:
            parts = [slice(start, min(start + step, tokens)) for start in range(0, tokens, step)]
            pieces = [
                self._piece(
                    self.shared.of(x), inputs.of(x), None if given is None else given[:, x], edited
                )
                for x in parts
            ]
            out = torch.cat([each for each, _ in pieces], 1)
            selections = [each for _, each in pieces if each is not None]
            selection = torch.cat(selections, 1) if selections else None
        scratch.own_selection = None if edited or attachments.has_hooks(self.module) else selection
        return out, selection

    def _tokens_at_once(self, rows: int, tokens: int) -> int:
        module = self.module
        # Hooks and adapters must see the whole prompt in one call, as they do in the stock model.
        if self._up is None or not all(map(attachments.is_stock, _parts(module))):
            return tokens
        keys = self._window() or module.config.index_topk
        return max(1, _ITEMS_AT_ONCE // (rows * max(module.num_heads * module.kv_lora_rank, keys)))

    def _window(self) -> int | None:
        if self._indexer is not None or not self.family.has_windows:
            return None
        window: int = self.module.sliding_window or self.shared.first + self.shared.slots.shape[1]
        return window

    def _piece(
        self, part: Pass, inputs: _Inputs, given: Tensor | None, edited: bool
    ) -> tuple[Tensor, Tensor | None]:
        module, family = self.module, self.family
        queries = family.queries(module, inputs.hidden, partial(latents.normalise, self.pages))
        query, query_rope = self._rotate_and_cache(part, inputs, queries.heads)
        if given is not None:
            indices = given[:, :, None].to(query.device)
        elif (window := self._window()) is not None:
            indices = windows.select(window, part.first, inputs.hidden, part.padding)
        else:
            indices = self._select(part, inputs, queries.compressed)
        out = self._attend(part, query, query_rope, indices, edited)
        if queries.gate is not None:
            out = (out * queries.gate).to(out.dtype)
        return module.o_proj(out.flatten(2)), indices[:, :, 0] if family.shares_top_k else None

    def _rotate_and_cache(self, part: Pass, inputs: _Inputs, heads: Tensor) -> Sequence[Tensor]:
        """Cache the tokens' latents, and return their queries' two parts."""
        module, family, pages = self.module, self.family, self.pages
        widths = module.qk_nope_head_dim, module.qk_rope_head_dim
        query, query_rope = heads.split_with_sizes(widths, -1)
        if not (family.shares_latents and module.is_kv_shared_layer):
            query_rope = latents.cache_keys_and_rotate_query(
                module, family, pages, part.slots.flatten(), inputs.hidden, query_rope, inputs.rope
            )
        elif module.qk_rope_head_dim:
            query_rope = latents.rotate(query_rope, inputs.rope)
        if not family.scales_by_position:
            return query, query_rope
        whole = torch.cat([query, query_rope], -1).transpose(1, 2)
        scaled: Tensor = module.softmax_scaling(whole, inputs.positions, head_dim_first=True)
        return scaled.transpose(1, 2).split_with_sizes(widths, -1)

    def _select(self, part: Pass, inputs: _Inputs, compressed: Tensor | None) -> Tensor:
        named = {"hidden_states": inputs.hidden, "position_embeddings": inputs.rope}
        named |= (
            {"position_ids": inputs.positions} if compressed is None else {"q_resid": compressed}
        )
        if self._stock_indexer:
            # Any order will do: a CPU saves a sort by rising position, and a device by score.
            best_first = not inputs.hidden.is_cpu
            return indexer.select(self._indexer, self.family, part, self.pages, named, best_first)
        indices: Tensor = self._indexer(
            **named, attention_mask=self._mask, cache=self._cache, **self._options
        )
        return indices[:, :, None]

    def _attend(
        self, part: Pass, query: Tensor, query_rope: Tensor, indices: Tensor, edited: bool
    ) -> Tensor:
        module, pages, up = self.module, self.pages, self._up
        sinks = module.sinks if self.family.has_sinks else None
        if up is None:
            whole = torch.cat([query, query_rope], -1)
            return expanded.attend(module, part, pages, whole, indices, sinks)
        # The stock model makes a mask of a selection, so an edited one may repeat or look ahead.
        indices = _without_repeats(indices) if edited else indices
        if pages.rope is not None and not module.qk_rope_head_dim:
            query_rope = query.new_zeros(*query.shape[:-1], pages.rope.shape[-1])
        mixed = npu_ops.sparse_attention(
            absorbed.to_latent(query, up),
            pages.latent,
            pages.latent,
            indices,
            module.scaling,
            query_rope=None if pages.rope is None else query_rope,
            key_rope=pages.rope,
            key_lens=part.key_lens,
            block_table=part.table,
            causal=not edited,
            sinks=sinks,
        )
        return absorbed.from_latent(mixed, up, module.v_head_dim)


def _share_latents(module: Any, pages: LayerPages, stored: Any) -> LayerPages:
    """Offer this layer's pages to later ones, or take an earlier one's. All use one table.

    They go through the model's own mapping, whose tensors accelerate moves between devices.
    """
    kind = "rope" if module.use_rope else "nope"
    if module.store_full_length_kv:
        stored[kind] = tuple(x for x in (pages.latent, pages.rope) if x is not None)
    if not module.is_kv_shared_layer:
        return pages
    latent, *rope = stored[kind]
    return pages._replace(latent=latent, rope=rope[0] if rope else None)


def _parts(module: Any) -> list[torch.nn.Module]:
    """The modules that are called on each piece of a prompt."""
    return [x for name, x in module.named_modules() if name and not name.startswith("kv_b_proj")]


def _up_projection(module: Any, like: Tensor) -> Tensor | None:
    """Return kv_b_proj's matrix as [heads, key and value channels, latent channels], if any."""
    expand = getattr(module.expand_kv, "__func__", None)
    matrix = None
    if expand is not None and expand.__module__.startswith("transformers.models."):
        matrix = attachments.matrix_of(module.kv_b_proj, module.kv_lora_rank, like)
    if matrix is None:
        _warn_of_expansion(type(module.kv_b_proj).__name__)
        return None
    return matrix.view(module.num_heads, -1, module.kv_lora_rank)


@once
def _warn_of_expansion(kind: str) -> None:
    warnings.warn(
        f"npu_ops calls kv_b_proj (a {kind}) on every cached token at each step, which is slower. "
        "It has a hook, a bias, quantised activations or code that is not known to be linear",
        stacklevel=1,
    )


def _without_repeats(indices: Tensor) -> Tensor:
    falling = indices.sort(descending=True).values.clamp(min=-1)
    return falling.masked_fill(falling.diff(prepend=falling[..., :1] + 1) == 0, -1)
