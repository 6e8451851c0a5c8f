"""topk."""

import math

import torch
from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops._core import op as library
from npu_ops._core.checks import Integers
from npu_ops._core.op import Run
from npu_ops.ops.indexer.calls import TopkCall


def topk(
    scores: Tensor,
    k: int,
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
    indices: Tensor = _op(
        checks.as_tensor("scores", scores),
        checks.as_count("k", k),
        checks.as_integers("lengths", lengths, scores),
        checks.as_flag("sorted", sorted),
        dispatch.as_backend_name(backend),
    )
    return indices


def _topk(
    run: Run, scores: Tensor, k: int, lengths: Tensor | None, sorted: bool, backend: str | None
) -> Tensor:
    checks.check_least_rank("scores", scores, 1, "[..., n]")
    *leading, n = scores.shape
    checks.check_kind("scores", scores, checks.WIDE_FLOAT_DTYPES, scores.device)
    checks.check_size("scores", n, 0, checks.MAX_KEYS, "scores a row")
    checks.check_count("k", k)
    checks.check_tensor("lengths", lengths, tuple(leading), checks.INDEX_DTYPES, scores.device)

    rows = math.prod(leading)
    indices = scores.new_empty((*leading, k), dtype=torch.int32)
    run("topk", TopkCall(scores.reshape(rows, n), lengths, indices.view(rows, k), sorted), backend)
    return indices


_op = library.register(
    "topk",
    "Tensor scores, SymInt k, Tensor? lengths=None, bool sorted=True, str? backend=None",
    "Tensor",
    _topk,
)
