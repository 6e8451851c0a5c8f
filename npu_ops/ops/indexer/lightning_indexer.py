"""The lightning indexer: each query's scores over its keys, and the positions of the best."""

from collections.abc import Iterator
from typing import Literal, TypedDict, overload

import torch
from torch import Tensor
from typing_extensions import Unpack

from npu_ops._core.annotations import Count, Ratio
from npu_ops._core.checks import Integers
from npu_ops._core.op import Arguments, Out, Outputs, Sample, Sampler, op, samples
from npu_ops.layout import Layout
from npu_ops.ops.indexer.calls import IndexerCall
from npu_ops.ops.indexer.inputs import Rounding, check_and_convert
from npu_ops.ops.indexer.random_inputs import scoring_samples

_SCHEMA_ORDER = "query key weights query_scale key_scale query_lens key_lens block_table key_ranges"


def _prepare_selection(args: Arguments, outputs: Outputs) -> IndexerCall:
    inputs, rows = check_and_convert(args)
    shape = *rows, args.top_k
    indices = outputs.allocate("out", shape, torch.int32)
    scores = outputs.allocate("out_scores", shape, torch.float32) if args.return_scores else None
    return IndexerCall(inputs, indices, scores, args.sorted)


def _prepare_scores(args: Arguments, outputs: Outputs) -> IndexerCall:
    inputs, rows = check_and_convert(args)
    scores = outputs.allocate("out", (*rows, inputs.batch.keys.capacity), torch.float32)
    return IndexerCall(inputs, None, scores, sorted=False)


class _Options(TypedDict, total=False):
    """The other keywords, for the overloads."""

    query_scale: Tensor | None
    key_scale: Tensor | None
    query_lens: Integers | None
    key_lens: Integers | None
    block_table: Integers | None
    layout: Layout
    top_k: Count
    causal: bool
    key_ranges: Integers | None
    sorted: bool
    rounding: Rounding
    out: Tensor | None
    backend: str | None
    compress_ratio: int


@overload
def lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    return_scores: Literal[False] = False,
    **options: Unpack[_Options],
) -> Tensor: ...
@overload
def lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    return_scores: Literal[True],
    **options: Unpack[_Options],
) -> tuple[Tensor, Tensor]: ...
@overload
def lightning_indexer(
    query: Tensor, key: Tensor, weights: Tensor, *, return_scores: bool, **options: Unpack[_Options]
) -> Tensor | tuple[Tensor, Tensor]: ...
@op(
    _prepare_selection,
    out=Out(("out", "out_scores?"), flag="return_scores"),
    schema_order=f"{_SCHEMA_ORDER} layout causal rounding",
)
def lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    query_lens: Integers | None = None,
    key_lens: Integers | None = None,
    block_table: Integers | None = None,
    layout: Layout = "BSND",
    top_k: Count = 2048,
    causal: bool = True,
    key_ranges: Integers | None = None,
    sorted: bool = True,
    rounding: Rounding = "fp32",
    return_scores: bool = False,
    out: Tensor | None = None,
    backend: str | None = None,
    compress_ratio: Ratio = 1,
) -> Tensor | tuple[Tensor, Tensor]:
    """Score every key that a query sees, and return the positions of the best `top_k`.

    score[j] = key_scale[j] * sum_h weights[h] * query_scale[h] * relu(query[h] . key[j])

    Args:
        query: [B, S, N, D], [B, N, S, D] or [T, N, D], as `layout` says; int8, float8_e4m3fn,
            bfloat16, float16 or float32. uint8 means MXFP4, as `mxfp4_quant` returns it.
        key: One head, in the query's dtype. [pages, page_size, 1, D] with a `block_table`;
            otherwise laid out as the query.
        weights, query_scale, key_scale: Their tensor's shape without D, in any float dtype.
            A missing scale is 1. MXFP4 needs both scales, in float8_e8m0fnu and with a last axis
            of one for each 32 channels. They apply before the dot product.
        query_lens, key_lens: [B], per request and never cumulative. Required for a TND or paged
            side; otherwise the full length.
        block_table: [B, pages]: each request's pages, in order.
        layout: "BSND", "BNSD" or "TND".
        top_k: The number of positions in each result row.
        causal: Query i of Lq sees the keys j <= Lk - Lq + i.
        key_ranges: [B, S, 2] or [T, 2]: each query's [start, end), narrowing what it sees.
        sorted: By falling score, with ties by rising position and NaN last. If False, the same
            positions in rising order.
        rounding: "fp32"; "fast", which lets a GPU multiply fp8 or MXFP4 in 8 bits, with sums of
            about 14 bits; or for int8 "ascend", which rounds to fp16 where A2 and A3 chips do.
        return_scores: Also return the fp32 score beside each position, and -inf beside -1.
        out: Receives the positions.
        backend: Forces a back end.
        compress_ratio: For a cache that holds one key for every r tokens. `key_lens` still counts
            tokens, and the query at position t sees the first (t + 1) // r keys. `key_ranges` and
            the result count keys.

    Returns:
        int32 in the query's shape with N = 1 and D = `top_k`: positions in the request, then -1.

    Raises:
        ParametersInvalid: For a bad argument, before anything is written.
        BackendUnavailable: If a forced back end cannot serve the call.
    """


@op(_prepare_scores, schema_order=_SCHEMA_ORDER)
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
    layout: Layout = "BSND",
    causal: bool = True,
    key_ranges: Integers | None = None,
    rounding: Rounding = "fp32",
    out: Tensor | None = None,
    backend: str | None = None,
    compress_ratio: Ratio = 1,
) -> Tensor:
    """Return the scores that `lightning_indexer` selects from; see it for the arguments.

    Returns:
        float32 in the query's shape with N = 1, and D the number of keys that the key tensor or
        the table can hold for one request. A key that the query does not see scores -inf.
    """


@samples(lightning_indexer)
def _selection_samples(sampler: Sampler) -> Iterator[Sample]:
    for sample in scoring_samples(sampler):
        flags = {"sorted": sampler.pick(True, False), "return_scores": "key_ranges" in sample}
        yield sample | flags | {"top_k": sampler.size(256)}


samples(lightning_indexer_scores)(scoring_samples)
