"""Which keys each query may attend to."""

import torch
from torch import Tensor

from npu_ops.ops.metadata.calls import MaskRule


def allowed(rule: MaskRule, q_lens: Tensor, kv_lens: Tensor, shape: torch.Size) -> Tensor:
    """Return booleans that broadcast to `shape`, which is [B, heads, rows, columns]."""
    head, row, column = (torch.arange(size, device=q_lens.device) for size in shape[1:])
    head, row = head[:, None, None], row[:, None]
    queries, keys = q_lens[:, None, None, None], kv_lens[:, None, None, None]
    inside = (row < queries) & (column < keys)
    position = row + keys - queries  # the queries are the last tokens

    if rule.kind == "padding":
        return inside
    if rule.kind in ("bidirectional", "bidirectional_glm"):
        return inside & ((column < keys - 1) | (row == queries - 1))
    causal = inside & (column <= position)
    if rule.kind == "sliding_window":
        return causal & (column > position - rule.window)
    if rule.kind == "block_sparse":
        row_block, column_block = position // rule.block_size, column // rule.block_size
        local = column_block > row_block - rule.local_blocks
        vertical = (column_block + head * rule.head_step + 1) % rule.vertical_stride == 0
        return causal & (local | vertical)
    return causal
