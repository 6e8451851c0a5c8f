"""One context over the ranks of a process group.

Rank r of N holds pages r, r + N, ... of each request, and its `block_table` lists just those.
Lengths and positions are the whole request's. All other arguments are the same on every rank.
"""

from npu_ops.distributed.attention import sparse_attention
from npu_ops.distributed.indexer import lightning_indexer

__all__ = ["lightning_indexer", "sparse_attention"]
