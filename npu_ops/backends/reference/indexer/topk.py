"""Top-k as a stable sort."""

import torch
from torch import Tensor

from npu_ops.backends.interface import kernel
from npu_ops.ops.indexer.calls import TopkCall

# Rows are sorted in blocks of about this many scores, to bound the memory.
BLOCK_SCORES = 1 << 22


def best_positions(scores: Tensor, lengths: Tensor, k: int, sorted: bool) -> Tensor:
    """Return int64 [rows, min(k, n)]: the best of each row's first `lengths` scores, then -1."""
    n = scores.shape[1]
    hidden = torch.arange(n, device=scores.device) >= lengths[:, None]
    # A stable rising sort of the negated scores keeps ties, and then NaN, in position order; so
    # hidden entries, made NaN, come last of all. Adding 0.0 turns -0.0 into 0.0.
    negated = (-scores + 0.0).masked_fill(hidden | scores.isnan(), torch.nan)
    best = negated.argsort(dim=1, stable=True)[:, :k]
    if not sorted:
        best = best.sort(dim=1).values
    return best.masked_fill(best >= lengths[:, None], -1)


@kernel("topk", supports={"lengths", "sorted"})
def run(call: TopkCall) -> None:
    scores, indices = call.scores, call.indices
    rows, n = scores.shape
    if call.lengths is None:
        lengths = torch.full((rows,), n, dtype=torch.int64, device=call.device)
    else:
        lengths = call.lengths.reshape(-1)

    indices.fill_(-1)
    step = max(1, BLOCK_SCORES // max(1, n))
    for first in range(0, rows, step):
        block = slice(first, first + step)
        best = best_positions(scores[block], lengths[block], indices.shape[1], call.sorted)
        indices[block, : best.shape[1]] = best
