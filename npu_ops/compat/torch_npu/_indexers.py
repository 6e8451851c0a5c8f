import re
from typing import Any

import torch
from torch import Tensor

import npu_ops
from npu_ops import checks, codes
from npu_ops.chips import HALVES
from npu_ops.compat.torch_npu import _chip, _lengths
from npu_ops.errors import ParametersInvalid
from npu_ops.limits import listed, why_not

_ALL_TOKENS = 2**63 - 1
_NO_MASK, _CAUSAL = 0, 3
[_HIFLOAT8_NUMBER] = codes.FORMATS[codes.HIFLOAT8].numbers
_VENDOR_NAMES = {
    "query_scale": "query_dequant_scale",
    "key_scale": "key_dequant_scale",
    "query_lens": _lengths.QUERY_LENS,
    "key_lens": _lengths.KEY_LENS,
    "top_k": "sparse_count",
}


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
    pre_tokens: int = _ALL_TOKENS,
    next_tokens: int = _ALL_TOKENS,
    return_value: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return (indices, values); values is empty unless asked for. TND lengths are cumulative."""
    tensors = _tensors(query=query, key=key, weights=weights)
    lens = actual_seq_lengths_query, actual_seq_lengths_key
    inputs = tensors | _lengths.batch_keywords(query, *lens, block_table, layout_query, layout_key)
    inputs["causal"] = _is_causal(sparse_mode, pre_tokens, next_tokens)
    if (chip := _chip.current) is not None:
        _chip.require("query", query.dtype, HALVES)
        _chip.require("weights", weights.dtype, chip.float_weights(query.dtype))
        if block_table is not None:
            _chip.require("return_value, with PA_BSND", return_value, (False,))
        _enforce_shapes(inputs, sparse_count)
    indices, values = _select(inputs, sparse_count, checks.as_flag("return_value", return_value))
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
    pre_tokens: int = _ALL_TOKENS,
    next_tokens: int = _ALL_TOKENS,
    query_dtype: int | None = None,
    key_dtype: int | None = None,
) -> Tensor:
    """Return the indices. int8 rounds as Ascend does, and TND lengths are cumulative."""
    tensors = _tensors(query=query, key=key, weights=weights)
    tensors |= _tensors(query_scale=query_dequant_scale, key_scale=key_dequant_scale)
    lens = actual_seq_lengths_query, actual_seq_lengths_key
    inputs = tensors | _lengths.batch_keywords(query, *lens, block_table, layout_query, layout_key)
    inputs["causal"] = _is_causal(sparse_mode, pre_tokens, next_tokens)
    inputs["rounding"] = "ascend" if query.dtype == torch.int8 else "fp32"
    _chip.enforce(why_not("query_quant_mode", query_quant_mode, (0,)))
    _chip.enforce(why_not("key_quant_mode", key_quant_mode, (0,)))
    if _chip.current is not None:
        _enforce_shapes(inputs, sparse_count)
        _enforce_factors(query.dtype, weights, query_dequant_scale, key_dequant_scale)
    inputs["query"] = _decoded("query_dtype", query_dtype, query)
    inputs["key"] = _decoded("key_dtype", key_dtype, key)
    return _select(inputs, sparse_count, False)[0]


def _tensors(**given: object) -> dict[str, Any]:
    return {name: checks.as_tensor(_VENDOR_NAMES.get(name, name), x) for name, x in given.items()}


def _is_causal(sparse_mode: int, pre_tokens: int, next_tokens: int) -> bool:
    _chip.enforce(why_not("sparse_mode", sparse_mode, (_NO_MASK, _CAUSAL)))
    _chip.enforce(why_not("pre_tokens", pre_tokens, (_ALL_TOKENS,)))
    _chip.enforce(why_not("next_tokens", next_tokens, (_ALL_TOKENS,)))
    return sparse_mode == _CAUSAL


def _decoded(name: str, number: int | None, tensor: Tensor) -> Tensor:
    """hifloat8 comes as uint8, and is the only dtype that has to be named. bfloat16 holds it."""
    stored = tensor.dtype == codes.HIFLOAT8
    _chip.enforce(why_not(name, number, (_HIFLOAT8_NUMBER if stored else None,)))
    if not stored:
        return tensor
    one = tensor.new_ones(1, 1, dtype=torch.float32)
    row, size = tensor.reshape(1, -1), max(1, tensor.numel())
    flat = npu_ops.block_dequant(
        row, one, col_block_size=size, dtype=torch.bfloat16, backend="reference"
    )
    return flat.view(tensor.shape)


def _enforce_shapes(inputs: dict[str, Any], k: int) -> None:
    assert _chip.current is not None
    for name in ("query", "key"):
        checks.check_least_rank(name, inputs[name], 3, "[..., N, D]")
        if inputs[name].numel() == 0:
            checks.refuse(name, "a tensor that is not empty", f"shape {list(inputs[name].shape)}")
    query, page_size = inputs["query"], inputs["key"].shape[1]
    page_size = None if inputs["block_table"] is None else page_size
    k = checks.as_integer("sparse_count", k)
    heads, width = query.shape[-2:]
    _chip.enforce(_chip.current.why_not_indexer(query.dtype, heads, width, page_size, k))


def _enforce_factors(dtype: torch.dtype, *factors: Tensor) -> None:
    assert _chip.current is not None
    _chip.require("query", dtype, _chip.current.factors)

    def named(dtypes: tuple[torch.dtype, ...]) -> str:
        return f"({', '.join(listed([each]) for each in dtypes)})"

    got, choices = named(tuple(x.dtype for x in factors)), _chip.current.factors[dtype]
    _chip.require("weights and the two scales", got, [named(each) for each in choices])


def _select(inputs: dict[str, Any], k: int, with_values: bool) -> tuple[Tensor, Tensor | None]:
    inputs["backend"] = _chip.backend()
    try:
        if _chip.current is not None and not _chip.current.sorts:
            return _select_unsorted(inputs, k, with_values)
        results: Any = npu_ops.lightning_indexer(**inputs, top_k=k, return_scores=with_values)
        return results if with_values else (results, None)
    except ParametersInvalid as error:
        message = re.sub(r"^\w+", lambda name: _VENDOR_NAMES.get(name[0], name[0]), str(error))
        message = message.replace("per-request (not cumulative) lengths that sum to", "an end of")
        raise ParametersInvalid(message.replace("a sum of ", "")) from None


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
