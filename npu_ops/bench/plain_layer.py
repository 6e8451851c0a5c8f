"""A V3.2 attention layer's decode step in well-written PyTorch: the patched layer's baseline.

Its caches are allocated once, it scores the keys in chunks that stay in the CPU's cache, and it
attends to the selected latents without expanding them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_ops._core.torch_private import int8_matmul


class History(NamedTuple):
    """Each is [tokens, ...]. The step writes the last row."""

    latents: Tensor
    ropes: Tensor
    index_keys: Tensor  # float32 or int8
    index_scales: Tensor | None  # for int8 keys


def step(
    module: Any, hidden: Tensor, rope: Any, history: History, product: torch.dtype, chunk: int
) -> Tensor:
    """`product` is float32, or int8 to multiply int8 keys as they are."""
    from transformers.models.deepseek_v32 import modeling_deepseek_v32 as stock

    nope, rank = module.qk_nope_head_dim, module.kv_lora_rank
    compressed = module.q_a_layernorm(module.q_a_proj(hidden))
    query = module.q_b_proj(compressed).view(1, module.num_heads, 1, -1)
    new = module.kv_a_proj_with_mqa(hidden)[None]
    query_rope, key_rope = stock.apply_rotary_pos_emb_interleave(
        query[..., nope:], new[..., rank:], *rope
    )
    history.latents[-1] = module.kv_a_layernorm(new[..., :rank]).flatten()
    history.ropes[-1] = key_rope.flatten()

    indexer, width = module.indexer, module.qk_rope_head_dim
    heads = indexer.wq_b(compressed).view(1, indexer.n_heads, 1, -1)
    key = indexer.k_norm(indexer.wk(hidden))[None]
    heads[..., :width], key[..., :width] = stock.apply_rotary_pos_emb(
        heads[..., :width], key[..., :width], *rope
    )
    weights = indexer.weights_proj(hidden).flatten()
    scores = index_scores(heads[0, :, 0], key.flatten(), weights, *history[2:], product, chunk)
    chosen = scores.topk(min(indexer.index_topk, len(scores)), sorted=False).indices

    latents, ropes = (each.index_select(0, chosen) for each in history[:2])
    up = module.kv_b_proj.weight.view(module.num_heads, -1, rank)
    absorbed = (query[0, ..., :nope] @ up[:, :nope])[:, 0]
    logits = (absorbed @ latents.T + query_rope[0, :, 0] @ ropes.T) * module.scaling
    mixed = up[:, nope:] @ (logits.softmax(-1) @ latents)[:, None].mT
    out: Tensor = module.o_proj(mixed.view(1, 1, -1))
    return out


def index_scores(
    heads: Tensor,
    key: Tensor,
    weights: Tensor,
    keys: Tensor,
    scales: Tensor | None,
    product: torch.dtype,
    chunk: int,
) -> Tensor:
    """Write the last of the keys, and score them all."""
    if scales is None:
        keys[-1] = key
    else:
        keys[-1], scales[-1] = _int8(key)
    if product == torch.int8:
        heads, head_scales = _int8(heads)
        weights = weights * head_scales
        dots = (int8_matmul(part, heads.T).relu_().float() for part in keys.split(chunk))
    else:
        dots = ((part.float() @ heads.T).relu_() for part in keys.split(chunk))
    scores = torch.cat([part @ weights for part in dots])
    return scores if scales is None else scores.mul_(scales)


def _int8(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(-1) / 127
    return (x / scale[..., None]).round().to(torch.int8), scale
