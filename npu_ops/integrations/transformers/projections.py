"""Each family's way from a layer's input to its queries. Tensors are [batch, tokens, ...]."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

Normalise = Callable[[Any, Tensor], Tensor]  # computes norm(x), given the two


class Queries(NamedTuple):
    heads: Tensor  # [batch, tokens, heads, channels], before rope
    compressed: Tensor | None = None  # the indexer's input, if it is not the layer's
    gate: Tensor | None = None  # multiplies the attention's output, in the shape of `heads`


def low_rank(module: Any, hidden: Tensor, normalise: Normalise) -> Queries:
    compressed = normalise(module.q_a_layernorm, module.q_a_proj(hidden))
    return Queries(_by_head(module, module.q_b_proj(compressed)), compressed)


def full_rank(module: Any, hidden: Tensor, normalise: Normalise) -> Queries:
    return Queries(_by_head(module, module.q_proj(hidden)))


def axk2(module: Any, hidden: Tensor, normalise: Normalise) -> Queries:
    raw = module.q_a_proj(hidden)
    compressed = normalise(module.q_a_layernorm, raw)
    both = _by_head(module, module.q_gate_proj(torch.cat([compressed, raw], -1)))
    heads, gate = both.split_with_sizes((module.qk_head_dim, module.v_head_dim), -1)
    return Queries(heads, compressed, gate.float().sigmoid())


def hy_v4(module: Any, hidden: Tensor, normalise: Normalise) -> Queries:
    gate = _by_head(module, module.gate_proj(hidden)).sigmoid()
    return low_rank(module, hidden, normalise)._replace(gate=gate)


def dots3(module: Any, hidden: Tensor, normalise: Normalise) -> Queries:
    queries = low_rank(module, hidden, lambda norm, x: normalise(norm, x) * module.q_lora_scale)
    return queries._replace(gate=_by_head(module, module.g_proj(hidden)).sigmoid())


def dots3_keys(module: Any, latents: Tensor, ropes: Tensor) -> tuple[Tensor, Tensor]:
    return latents * module.kv_lora_scale, module.k_rope_only_layernorm(ropes[:, None])[:, 0]


def _by_head(module: Any, x: Tensor) -> Tensor:
    return x.view(*x.shape[:2], module.num_heads, -1)
