"""lightning_indexer and lightning_indexer_scores."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops._core import op as library
from npu_ops._core.checks import Integers
from npu_ops._core.op import Run
from npu_ops.ops.indexer import inputs as indexer_inputs
from npu_ops.ops.indexer.calls import IndexerCall


@overload
def lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    return_scores: Literal[False] = False,
    **options: Any,
) -> Tensor: ...
@overload
def lightning_indexer(
    query: Tensor, key: Tensor, weights: Tensor, *, return_scores: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def lightning_indexer(
    query: Tensor, key: Tensor, weights: Tensor, *, return_scores: bool, **options: Any
) -> Tensor | tuple[Tensor, Tensor]: ...
def lightning_indexer(  # type: ignore[misc]  # the overloads leave the other keywords open
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    query_lens: Integers | None = None,
    key_lens: Integers | None = None,
    block_table: Integers | None = None,
    layout: str = "BSND",
    top_k: int = 2048,
    causal: bool = True,
    key_ranges: Integers | None = None,
    sorted: bool = True,
    rounding: str = "fp32",
    return_scores: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Score every key that a query sees, and return the positions of the best `top_k`.

    score[j] = key_scale[j] * sum_h weights[h] * query_scale[h] * relu(query[h] . key[j])

    Args:
        query: [B, S, N, D], [B, N, S, D] or [T, N, D], as `layout` says; int8, float8_e4m3fn,
            bfloat16, float16 or float32.
        key: One head, in the query's dtype. [pages, page_size, 1, D] with a `block_table`;
            otherwise laid out as the query.
        weights, query_scale, key_scale: Their tensor's shape without D, in any float dtype.
            A missing scale is 1.
        query_lens, key_lens: [B], per request and never cumulative. Required for a TND or paged
            side; otherwise the full length.
        block_table: [B, pages]: each request's pages, in order.
        layout: "BSND", "BNSD" or "TND".
        top_k: The number of positions in each result row.
        causal: Query i of Lq sees the keys j <= Lk - Lq + i.
        key_ranges: [B, S, 2] or [T, 2]: each query's [start, end), narrowing what it sees.
        sorted: By falling score, with ties by rising position and NaN last. If False, the same
            positions in rising order.
        rounding: "fp32", or for int8 "ascend", which rounds to fp16 where A2 and A3 chips do.
        return_scores: Also return the fp32 score beside each position, and -inf beside -1.
        out: Receives the positions.
        backend: Forces a back end.

    Returns:
        int32 in the query's shape with N = 1 and D = `top_k`: positions in the request, then -1.

    Raises:
        ParametersInvalid: For a bad argument, before anything is written.
        BackendUnavailable: If a forced back end cannot serve the call.
    """
    integers = query_lens, key_lens, block_table, key_ranges
    inputs = indexer_inputs.for_schema(
        query, key, weights, (query_scale, key_scale), integers, layout, causal, rounding
    )
    return_scores = checks.as_flag("return_scores", return_scores)
    options = (
        checks.as_count("top_k", top_k),
        checks.as_flag("sorted", sorted),
        return_scores,
        dispatch.as_backend_name(backend),
    )
    if out is None:
        results = _select_op(*inputs, *options)
    else:
        checks.as_tensor("out", out)
        scores = out.new_empty(out.shape, dtype=torch.float32) if return_scores else None
        _select_into_op(out, scores, *inputs, *options)
        results = [out, scores]
    return (results[0], results[1]) if return_scores else results[0]


def lightning_indexer_scores(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    query_lens: Integers | None = None,
    key_lens: Integers | None = None,
    block_table: Integers | None = None,
    layout: str = "BSND",
    causal: bool = True,
    key_ranges: Integers | None = None,
    rounding: str = "fp32",
    out: Tensor | None = None,
    backend: str | None = None,
) -> Tensor:
    """Return the scores that `lightning_indexer` selects from; see it for the arguments.

    Returns:
        float32 in the query's shape with N = 1, and D the number of keys that the key tensor or
        the table can hold for one request. A key that the query does not see scores -inf.
    """
    integers = query_lens, key_lens, block_table, key_ranges
    inputs = indexer_inputs.for_schema(
        query, key, weights, (query_scale, key_scale), integers, layout, causal, rounding
    )
    backend = dispatch.as_backend_name(backend)
    if out is None:
        scores: Tensor = _scores_op(*inputs, backend)
        return scores
    _scores_into_op(checks.as_tensor("out", out), *inputs, backend)
    return out


def _select(run: Run, out: Tensor | None, out_scores: Tensor | None, *given: Any) -> list[Tensor]:
    *shared, top_k, sorted, return_scores, backend = given
    inputs, row_shape = indexer_inputs.check_and_convert(*shared)
    checks.check_count("top_k", top_k)
    shape, query = (*row_shape, top_k), inputs.query
    indices = library.output("out", out, shape, torch.int32, query, shared)
    scores = None
    if return_scores:
        others = (out, *shared)
        scores = library.output("out_scores", out_scores, shape, torch.float32, query, others)
    ran = run("lightning_indexer", IndexerCall(inputs, indices, scores, sorted), backend)
    [indices] = library.filled(ran, indices)
    indices = library.deliver(indices, out)
    return [indices] if scores is None else [indices, library.deliver(scores, out_scores)]


def _score(run: Run, out: Tensor | None, *given: Any) -> Tensor:
    *shared, backend = given
    inputs, row_shape = indexer_inputs.check_and_convert(*shared)
    shape = (*row_shape, inputs.batch.keys.capacity)
    scores = library.output("out", out, shape, torch.float32, inputs.query, shared)
    run("lightning_indexer_scores", IndexerCall(inputs, None, scores, False), backend)
    return library.deliver(scores, out)


_SELECT = (
    f"{indexer_inputs.SCHEMA}, SymInt top_k=2048, bool sorted=True, bool return_scores=False, "
    "str? backend=None"
)
_select_op = library.register("lightning_indexer", _SELECT, "Tensor[]", _select, outs=2)
_select_into_op = library.register_into(
    "lightning_indexer", "Tensor(a!) out, Tensor(b!)? out_scores", _SELECT, _select
)

_SCORE = f"{indexer_inputs.SCHEMA}, str? backend=None"
_scores_op = library.register("lightning_indexer_scores", _SCORE, "Tensor", _score, outs=1)
_scores_into_op = library.register_into(
    "lightning_indexer_scores", "Tensor(a!) out", _SCORE, _score
)
