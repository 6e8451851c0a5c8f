"""Exact top-k from the chip's own, which promises nothing about ties or NaN."""

import torch
from torch import Tensor

from npu_ops._core.constraints import first_reason, unsupported
from npu_ops.backends.ascend import operands
from npu_ops.backends.interface import kernel
from npu_ops.formats.keys import FLOAT_DTYPES
from npu_ops.ops.indexer.calls import TopkCall

_SCORES_AT_ONCE = 1 << 24
_LONGEST_ROW = 1 << 22  # three times this is exact in float32


def unsupported_length(n: int) -> str | None:
    return None if n <= _LONGEST_ROW else f"it ranks up to {_LONGEST_ROW} scores a row, not {n}"


def best_positions(scores: Tensor, hidden: Tensor | None, k: int, sorted: bool) -> Tensor:
    """Return int32 [..., min(k, n)]: the best of each row's float32 scores, then -1.

    One top-k finds the worst score to keep. A second, on ranks that are all different, takes the
    scores above it and then its ties, each by position. Only floats stay on the AI cores.
    """
    n, is_nan = scores.shape[-1], scores.isnan()
    k, last = min(k, n), is_nan if hidden is None else is_nan | hidden
    scores = scores.masked_fill(last, -torch.inf)
    worst = scores.topk(k).values[..., -1:]
    # 3 above the worst, 2 at it, 1 for NaN, and 0 for the rest.
    tier = ((scores >= worst) * 2.0).masked_fill_(scores > worst, 3).masked_fill_(is_nan, 1)
    if hidden is not None:
        tier.masked_fill_(hidden, 0)
    ranks, best = (tier * n - torch.arange(n, dtype=torch.float32, device=scores.device)).topk(k)
    positions = best.int().masked_fill_(ranks <= 0, -1)
    if not sorted:
        return operands.by_rising_position(positions)
    kept = scores.gather(-1, best) + 0.0  # -0.0 becomes 0.0
    return positions.gather(-1, kept.argsort(dim=-1, descending=True, stable=True))


def _unsupported_reason(call: TopkCall) -> str | None:
    dtype = unsupported("scores", call.scores.dtype, FLOAT_DTYPES)
    return first_reason(dtype, unsupported_length(call.scores.shape[1]))


@kernel("topk", supports={"lengths", "sorted"}, unsupported_reason=_unsupported_reason)
def run(call: TopkCall) -> None:
    (rows, n), k = call.scores.shape, call.indices.shape[1]
    if k > n:
        call.indices.fill_(-1)
    step = max(1, _SCORES_AT_ONCE // max(1, n))
    for first in range(0, rows if n and k else 0, step):
        block, hidden = slice(first, first + step), None
        if call.lengths is not None:
            lengths = call.lengths.reshape(-1, 1)[block]
            hidden = torch.arange(n, dtype=lengths.dtype, device=call.device) >= lengths
        call.indices[block, :n] = best_positions(call.scores[block].float(), hidden, k, call.sorted)
