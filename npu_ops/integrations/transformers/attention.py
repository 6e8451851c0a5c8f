"""A layer's attention on our ops: cache the new latents, and attend to the selected ones."""

import warnings
from functools import cache as once
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import npu_ops
from npu_ops._core import checks
from npu_ops.integrations.transformers import attachments, indexer, latents
from npu_ops.integrations.transformers.families import Family
from npu_ops.integrations.transformers.latent_cache import LatentCache, LayerPages, Pass

_ITEMS_AT_ONCE = 1 << 24  # a prompt goes through in pieces whose widest tensor is this large
# transformers' own attention functions, which all compute the softmax that we do.
_STOCK_ATTENTIONS = "eager", "sdpa", "flash_attention_", "flex_attention", "kernels-community/flash"


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, out: Tensor, *sources: Tensor) -> Tensor:
        return out.clone()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("npu_ops' attention is for inference: unpatch the model to train it")


def check_replaceable(attention: Any) -> None:
    """Refuse an attention that does something which our forward would leave out."""
    for module in filter(None, [attention, attention.indexer]):
        attachments.check_own_forward(module)
    _check_attention_function(attention)


def _check_attention_function(module: Any) -> None:
    if not (name := module.config._attn_implementation or "eager").startswith(_STOCK_ATTENTIONS):
        checks.refuse("attn_implementation", "one of transformers' own, which we replace", name)


def _check_options(module: Any, options: dict[str, Any]) -> None:
    _check_attention_function(module)
    if module.training and module.attention_dropout:
        checks.refuse("model", "one in eval mode, since it has attention dropout", "training mode")
    wants_weights = options.get("output_attentions", module.config.output_attentions)
    if wants_weights and module.config._attn_implementation == "eager":  # no other returns them
        checks.refuse("output_attentions", "False, since a patched model keeps no weights", True)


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
    _check_options(module, options)
    old_name = options.pop("past_key_values", None)
    cache, layer = old_name if cache is None else cache, module.layer_idx
    if cache is None:
        cache, layer = LatentCache._for_one_call(module, hidden_states.device, index_dtype), 0
    if not isinstance(cache, LatentCache):
        expected = "None or a LatentCache, since the model is patched"
        checks.refuse("cache", expected, type(cache).__name__)
    if module.indexer is None and prev_topk_indices is None:
        checks.refuse("prev_topk_indices", "a selection, since this layer has no indexer", None)

    def run(shared: Pass, pages: LayerPages) -> tuple[Tensor | None, ...]:
        with torch.no_grad():
            call = _Call(module, family, cache, shared, pages, attention_mask, options)
            out, selection = call.run(hidden_states, position_embeddings, prev_topk_indices)
        if torch.is_grad_enabled():
            out = _NoBackward.apply(out, hidden_states, *module.parameters())  # type: ignore[no-untyped-call]
        return (out, None, selection) if family.shares_top_k else (out, None)

    return cache._fill(layer, attention_mask, hidden_states, run)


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
        self.module, self.family, self.shared, self.pages = module, family, shared, pages
        self._cache, self._mask, self._options = cache, mask, options
        self._up = _up_projection(module, pages.latent)
        self._stock_indexer = module.indexer is None or attachments.is_stock(module.indexer)

    def run(
        self, hidden: Tensor, rope: tuple[Tensor, Tensor], given: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        module, scratch, (rows, tokens, _) = self.module, self._cache._scratch, hidden.shape
        edited = (
            given is not scratch.own_selection
            if module.indexer is None
            else not self._stock_indexer
        )
        step = max(1, tokens)
        # Hooks and adapters must see the whole prompt in one call, as they do in the stock model.
        plain = tokens > 1 and not edited and self._up is not None
        if plain and all(map(attachments.is_stock, _parts(module))):
            widest = max(module.num_heads * module.kv_lora_rank, module.config.index_topk)
            step = max(1, _ITEMS_AT_ONCE // (rows * widest))
        outs, selections = [], []
        for start in range(0, tokens, step):
            part = slice(start, min(start + step, tokens))
            inputs, (cos, sin) = hidden[:, part], (x[:, part] for x in rope)
            compressed_query = latents.compressed_query(module, self.pages, inputs)
            query, query_rope = self._project(part, inputs, compressed_query, cos, sin)
            if module.indexer is not None:
                indices = self._select(part, inputs, compressed_query, (cos, sin))
            elif given is not None:
                indices = given[:, part, None].to(hidden.device)
            outs.append(module.o_proj(self._attend(part, query, query_rope, indices, edited)))
            if self.family.shares_top_k:
                selections.append(indices[:, :, 0])
        selection = _joined(selections) if selections else None
        scratch.own_selection = None if edited or attachments.has_hooks(module) else selection
        return _joined(outs), selection

    def _project(
        self, tokens: slice, hidden: Tensor, compressed_query: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Cache the tokens' latents, and return their queries' two parts."""
        module, nope = self.module, self.module.qk_nope_head_dim
        query = module.q_b_proj(compressed_query).unflatten(-1, (-1, module.qk_head_dim))
        slots = self.shared.slots[:, tokens].flatten()
        return query[..., :nope], latents.cache_keys_and_rotate_query(
            module, self.pages, slots, hidden, query[..., nope:], (cos, sin)
        )

    def _select(
        self, tokens: slice, hidden: Tensor, compressed_query: Tensor, rope: tuple[Tensor, Tensor]
    ) -> Tensor:
        module = self.module.indexer
        if self._stock_indexer:
            # Any order will do: a CPU saves a sort by rising position, and a device by score.
            inputs = tokens, hidden, compressed_query, rope, not hidden.is_cpu
            return indexer.select(module, self.family, self.shared, self.pages, *inputs)
        indices: Tensor = module(
            hidden_states=hidden,
            q_resid=compressed_query,
            position_embeddings=rope,
            attention_mask=self._mask,
            cache=self._cache,
            **self._options,
        )
        return indices[:, :, None]

    def _attend(
        self, tokens: slice, query: Tensor, query_rope: Tensor, indices: Tensor, edited: bool
    ) -> Tensor:
        module, keys, up = self.module, self.pages.latent, self._up
        if up is None:
            return self._attend_expanded(torch.cat([query, query_rope], -1), indices)
        # The stock model makes a mask of a selection, so an edited one may repeat or look ahead.
        indices = _without_repeats(indices) if edited else indices
        nope = module.qk_nope_head_dim
        out = npu_ops.sparse_attention(
            _by_head(query, up[:, :nope]),
            keys,
            keys,
            indices,
            module.scaling,
            query_rope=query_rope,
            key_rope=self.pages.rope,
            causal=not edited,
            **self.shared.paging(tokens),
        )
        return _by_head(out, up[:, nope:].mT).flatten(2)

    def _attend_expanded(self, query: Tensor, indices: Tensor) -> Tensor:
        """Call kv_b_proj on the whole history, and attend under a mask, as the stock model does.

        That also rounds as it does, which quantised activations in the next layer would magnify.
        """
        length, table = self.shared.first + query.shape[1], self.shared.table.long()
        caches = self.pages.latent, self.pages.rope
        key, value = self.module.expand_kv(
            *(x[table].flatten(1, 2)[:, None, :length, 0].contiguous() for x in caches)
        )
        outs, step = [], max(1, _ITEMS_AT_ONCE // (len(query) * length))
        for queries, chosen in zip(query.split(step, 1), indices.split(step, 1), strict=True):
            mask = _as_mask(chosen.transpose(1, 2), length)
            inputs = queries.transpose(1, 2).to(key.dtype), key, value, mask
            out = scaled_dot_product_attention(*inputs, scale=self.module.scaling)
            outs.append(out.where(mask.any(-1, keepdim=True), 0).transpose(1, 2).flatten(2))
        return _joined(outs)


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


def _as_mask(indices: Tensor, length: int) -> Tensor:
    mask = indices.new_zeros(*indices.shape[:-1], length + 2, dtype=torch.bool)
    return mask.scatter_(-1, indices.long().clamp(-1, length) + 1, True)[..., 1:-1].contiguous()


def _without_repeats(indices: Tensor) -> Tensor:
    falling = indices.sort(descending=True).values.clamp(min=-1)
    return falling.masked_fill(falling.diff(prepend=falling[..., :1] + 1) == 0, -1)


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 1)


def _by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """[batch, tokens, heads, m] x [heads, m, n] -> [batch, tokens, heads, n]."""
    product = torch.bmm(x.flatten(0, 1).transpose(0, 1), matrices)
    return product.transpose(0, 1).view(*x.shape[:3], -1)
