"""Exact top-k of each row of scores."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.annotations import Count
from npu_ops._core.checks import Integers
from npu_ops._core.op import Arguments, Outputs, Sample, Sampler, op, samples
from npu_ops.ops.indexer.calls import TopkCall


def _prepare(args: Arguments, outputs: Outputs) -> TopkCall:
    scores, device = args.scores, args.scores.device
    checks.check_least_rank("scores", scores, 1, "[..., n]")
    *leading, n = scores.shape
    checks.check_kind("scores", scores, checks.WIDE_FLOAT_DTYPES, device)
    checks.check_size("scores", n, 0, checks.MAX_KEYS, "scores a row")
    checks.check_tensor("lengths", args.lengths, tuple(leading), checks.INDEX_DTYPES, device)
    rows, indices = math.prod(leading), outputs.allocate("indices", (*leading, args.k), torch.int32)
    return TopkCall(scores.reshape(rows, n), args.lengths, indices.view(rows, args.k), args.sorted)


@op(_prepare)
def topk(
    scores: Tensor,
    k: Count,
    lengths: Integers | None = None,
    *,
    sorted: bool = True,
    backend: str | None = None,
) -> Tensor:
    """Return the positions of each row's `k` best scores, exactly.

    Args:
        scores: [..., n] in float16, bfloat16, float32 or float64. -inf is an ordinary score.
        k: The number of positions in each result row. It may exceed n.
        lengths: [...]: how many of each row's first scores count. By default, all.
        sorted: By falling score, with ties (0.0 and -0.0 too) by rising position and NaN last.
            If False, the same positions in rising order.
        backend: Forces a back end.

    Returns:
        int32 [..., k]: positions, then -1 where a row has fewer than `k` scores.

    Raises:
        ParametersInvalid: For a bad argument.
        BackendUnavailable: If a forced back end cannot serve the call.
    """


@samples(topk)
def _samples(sampler: Sampler) -> Iterator[Sample]:
    n = sampler.pick(20_000, 1, 17, 130, 9000)
    distinct, lengths = sampler.normal(3, n), torch.tensor(sampler.lengths(n, 0, 100, most=n))
    for scores in (distinct, distinct.round(), distinct.log(), distinct.bfloat16()):
        for sorted in (True, False):
            yield {"scores": scores, "k": sampler.size(256), "lengths": lengths, "sorted": sorted}
