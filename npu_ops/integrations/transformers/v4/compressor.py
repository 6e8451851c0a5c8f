"""A compressor, or the indexer's, as one op."""

from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops.integrations.transformers import attachments
from npu_ops.integrations.transformers.v4.passes import Pass
from npu_ops.integrations.transformers.v4.streams import Compressed


def can_fuse(module: Any) -> bool:
    """Whether the op may take the place of the module's norm and rope."""
    return attachments.is_stock(module.kv_norm) and attachments.is_stock(module.rotary_emb)


def project(module: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Return the values and their logits."""
    return module.kv_proj(hidden), module.gate_proj(hidden)


def compress(module: Any, kept: Compressed, shared: Pass, values: Tensor, logits: Tensor) -> None:
    """Take all the pass's tokens at once, so that no state is stored between its pieces."""
    piece, norm, rotary = shared.whole, module.kv_norm, module.rotary_emb
    gain, inv_freq = norm.weight, rotary.compress_inv_freq
    if inv_freq.device != shared.device:
        inv_freq = inv_freq.to(shared.device)
    if (factor := rotary.compress_attention_scaling) != 1:  # of cos and sin, so of their channels
        plain, rope = gain.float().tensor_split([len(gain) - 2 * len(inv_freq)])
        gain = torch.cat([plain, rope * factor])
    npu_ops.compress(
        kept.rows,
        kept.state.pages,
        piece.pack(values),
        piece.pack(logits),
        module.position_bias,
        gain,
        inv_freq,
        block_table=shared.table(kept.entries.group),
        state_table=shared.table(kept.state.group),
        key_lens=piece.key_lens,
        query_lens=piece.query_lens,
        eps=norm.variance_epsilon,
        hadamard=kept.takes_hadamard(module.head_dim),
    )
