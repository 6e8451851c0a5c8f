"""The stand-in's two lightning indexers."""

from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops._core import checks
from npu_ops._core.constraints import listed, unsupported
from npu_ops.backends.ascend.chips import HALVES, INDEXER, QUANTISED_INDEXER
from npu_ops.compat.torch_npu import _chip, _lengths
from npu_ops.compat.torch_npu._lengths import ALL_TOKENS

_VENDOR_NAMES = {
    "query_scale": "query_dequant_scale",
    "key_scale": "key_dequant_scale",
    "top_k": "sparse_count",
} | _lengths.names("key")


def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = ALL_TOKENS,
    next_tokens: int = ALL_TOKENS,
    return_value: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return (indices, values); values is empty unless asked for. TND lengths are cumulative."""
    tensors = _chip.tensors(query=query, key=key, weights=weights)
    lens = actual_seq_lengths_query, actual_seq_lengths_key
    inputs = tensors | _lengths.batch_keywords(
        query, *lens, block_table, layout_query, layout_key, "key"
    )
    inputs["causal"] = _lengths.is_causal(sparse_mode, pre_tokens, next_tokens)
    if (chip := _chip.current) is not None:
        _chip.require("query", query.dtype, HALVES)
        _chip.require("weights", weights.dtype, chip.float_weights(query.dtype))
        if block_table is not None:
            _chip.require("return_value, with PA_BSND", return_value, (False,))
        _enforce_shapes(inputs, sparse_count)
        _chip.require_no_gaps(INDEXER, block_table is not None, key=key)
    indices, values = select(inputs, sparse_count, checks.as_flag("return_value", return_value))
    return indices, query.new_empty(0) if values is None else values.to(query.dtype)


def npu_quant_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    query_quant_mode: int,
    key_quant_mode: int,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = ALL_TOKENS,
    next_tokens: int = ALL_TOKENS,
    query_dtype: int | None = None,
    key_dtype: int | None = None,
) -> Tensor:
    """Return the indices. int8 rounds as Ascend does, and TND lengths are cumulative."""
    tensors = _chip.tensors(query=query, key=key, weights=weights)
    _chip.tensors(query_dequant_scale=query_dequant_scale, key_dequant_scale=key_dequant_scale)
    tensors |= {"query_scale": query_dequant_scale, "key_scale": key_dequant_scale}
    lens = actual_seq_lengths_query, actual_seq_lengths_key
    inputs = tensors | _lengths.batch_keywords(
        query, *lens, block_table, layout_query, layout_key, "key"
    )
    inputs["causal"] = _lengths.is_causal(sparse_mode, pre_tokens, next_tokens)
    inputs["rounding"] = "ascend" if query.dtype == torch.int8 else "fp32"
    _chip.enforce(unsupported("query_quant_mode", query_quant_mode, (0,)))
    _chip.enforce(unsupported("key_quant_mode", key_quant_mode, (0,)))
    if _chip.current is not None:
        _enforce_shapes(inputs, sparse_count)
        _enforce_factors(query.dtype, weights, query_dequant_scale, key_dequant_scale)
        caches = {"key": key, "key_dequant_scale": key_dequant_scale}
        _chip.require_no_gaps(QUANTISED_INDEXER, block_table is not None, **caches)
    inputs["query"] = _chip.decoded("query_dtype", query_dtype, query)
    inputs["key"] = _chip.decoded("key_dtype", key_dtype, key)
    return select(inputs, sparse_count, False)[0]


def _enforce_shapes(inputs: dict[str, Any], k: int) -> None:
    assert _chip.current is not None
    query, page_size = inputs["query"], _chip.page_size(inputs)
    k = checks.as_integer("sparse_count", k)
    heads, width = query.shape[-2:]
    _chip.enforce(_chip.current.unsupported_indexer(query.dtype, heads, width, page_size, k))


def _enforce_factors(dtype: torch.dtype, *factors: Tensor) -> None:
    assert _chip.current is not None
    _chip.require("query", dtype, _chip.current.factors)

    def named(dtypes: tuple[torch.dtype, ...]) -> str:
        return f"({', '.join(listed([each]) for each in dtypes)})"

    got, choices = named(tuple(x.dtype for x in factors)), _chip.current.factors[dtype]
    _chip.require("weights and the two scales", got, [named(each) for each in choices])


def select(inputs: dict[str, Any], k: int, with_values: bool) -> tuple[Tensor, Tensor | None]:
    inputs["backend"] = _chip.backend()
    with _chip.renaming(_VENDOR_NAMES):
        if _chip.current is not None and not _chip.current.sorts:
            return _select_unsorted(inputs, k, with_values)
        results: Any = npu_ops.lightning_indexer(**inputs, top_k=k, return_scores=with_values)
        return results if with_values else (results, None)


def _select_unsorted(
    inputs: dict[str, Any], k: int, with_values: bool
) -> tuple[Tensor, Tensor | None]:
    scores = npu_ops.lightning_indexer_scores(**inputs)
    # A row sees a prefix of the keys, and the rest score -inf.
    seen = ((scores != -torch.inf).flip(-1).cumsum(-1, dtype=torch.int32) > 0).sum(-1)
    indices = npu_ops.topk(scores.bfloat16(), k, seen, sorted=False, backend=inputs["backend"])
    if not with_values:
        return indices, None
    values = scores.gather(-1, indices.clamp(min=0).long()).bfloat16()
    return indices, values.masked_fill(indices < 0, -torch.inf)
