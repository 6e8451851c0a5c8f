"""A V4 layer's decode step in well-written PyTorch: the baseline for the patched layer.

Its caches are allocated once, it scores the keys in chunks that stay in the CPU's cache, and it
pools only when a token finishes an entry. The window is a ring, which the selected entries follow
in one buffer, so attention copies nothing else.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from npu_ops.bench import plain_layer


class History(NamedTuple):
    """The step writes the last entry and the last index key."""

    rows: Tensor  # [window + top_k, D]: the ring, by position % window, and room for a selection
    entries: Tensor
    state: Tensor  # [2 * ratio, 2 * C]: the projections of the last two groups, with their bias
    index_keys: Tensor  # float32 or int8
    index_scales: Tensor | None  # for int8 keys
    index_state: Tensor


def step(
    module: Any,
    hidden: Tensor,
    rope: tuple[Tensor, Tensor],
    position: int,
    history: History,
    product: torch.dtype,
    chunk: int,
) -> Tensor:
    """Run the token that finishes an entry. `product` is as for `plain_layer.step`."""
    compressor, window, rows = module.compressor, module.sliding_window, history.rows
    indexer, factors = compressor.indexer, torch.complex(*(x[0, 0, ::2].float() for x in rope))
    compressed = _norm(module.q_a_proj(hidden), module.q_a_norm)
    query = _norm(module.q_b_proj(compressed).view(module.num_heads, -1), module.q_b_norm)
    rows[position % window] = _rotated(_norm(module.kv_proj(hidden)[0, 0], module.kv_norm), factors)

    angles = (position + 1 - compressor.compress_rate) * compressor.rotary_emb.compress_inv_freq
    group_factors = torch.polar(torch.ones_like(angles), angles)
    history.entries[-1] = _rotated(_pooled(compressor, hidden, history.state), group_factors)
    key = _rotated(_pooled(indexer, hidden, history.index_state), group_factors)

    heads = _rotated(indexer.q_b_proj(compressed).view(indexer.num_heads, -1), factors).float()
    weights = indexer.scorer.weights_proj(hidden).flatten().float()
    keys = history.index_keys, history.index_scales
    scores = plain_layer.index_scores(heads, key, weights, *keys, product, chunk)
    chosen = scores.topk(indexer.index_topk, sorted=False).indices

    torch.index_select(history.entries, 0, chosen, out=rows[window:])
    wide = rows.float()
    logits = (_rotated(query, factors).float() @ wide.T).mul_(module.scaling)
    shares = torch.cat([logits, module.sinks[:, None]], 1).softmax(1)[:, :-1]
    out = _rotated(shares @ wide, factors.conj()).to(hidden.dtype)
    grouped = module.o_a_proj(out.view(1, 1, module.config.o_groups, -1))
    projected: Tensor = module.o_b_proj(grouped.flatten(2))
    return projected


def _pooled(module: Any, hidden: Tensor, state: Tensor) -> Tensor:
    ratio, width = module.compress_rate, module.head_dim
    state[-1, : 2 * width] = module.kv_proj(hidden)[0, 0]
    torch.add(module.gate_proj(hidden)[0, 0], module.position_bias[-1], out=state[-1, 2 * width :])
    parts = state.view(2, ratio, 2, 2, width)
    values, logits = torch.cat([parts[0, :, :, 0], parts[1, :, :, 1]]).unbind(1)
    return _norm((logits.softmax(0) * values).sum(0), module.kv_norm)


def _norm(x: Tensor, norm: Any) -> Tensor:
    gain = getattr(norm, "weight", None)
    return rms_norm(x.float(), x.shape[-1:], gain, norm.variance_epsilon).to(x.dtype)


def _rotated(x: Tensor, factors: Tensor) -> Tensor:
    """Rope, in place if `x` is float32."""
    x = x.float()
    torch.view_as_complex(x[..., -2 * len(factors) :].unflatten(-1, (-1, 2))).mul_(factors)
    return x
