"""DeepSeek-V4's indexer, which has one key for every `cmp_ratio` tokens."""

from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.backends.ascend import v4
from npu_ops.compat.device.operators import plans
from npu_ops.compat.device.operators.arguments import (
    chip,
    expect,
    expect_contiguous_pages,
    one_of,
)
from npu_ops.compat.device.operators.declaration import operator
from npu_ops.compat.torch_npu import _chip, _indexers, _lengths

_OPERANDS = """Tensor query, Tensor key, Tensor weights, Tensor query_dequant_scale,
Tensor key_dequant_scale"""
_BATCH = """Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_key=None,
Tensor? block_table=None, Tensor? metadata=None, str layout_query='BSND'"""
_OPTIONS = """int sparse_count=2048, int sparse_mode=3, int pre_tokens=9223372036854775807,
int next_tokens=9223372036854775807, int cmp_ratio=1, bool return_value=False"""


@operator(
    f"""custom::npu_quant_lightning_indexer({_OPERANDS}, int query_quant_mode, int key_quant_mode,
    *, {_BATCH}, str layout_key='PA_BSND', {_OPTIONS}, int? query_dtype=None, int? key_dtype=None)
    -> (Tensor, Tensor)""",
    chips=v4.CHIPS[v4.RECIPES, v4.INDEXER],
    modes="It is `_C_ascend::npu_vllm_quant_lightning_indexer`.",
    source="cann-recipes-infer's binding and page.",
)
def select_entries(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    query_quant_mode: int,
    key_quant_mode: int,
    actual_seq_lengths_query: Tensor | None,
    actual_seq_lengths_key: Tensor | None,
    block_table: Tensor | None,
    metadata: Tensor | None,
    layout_query: str,
    layout_key: str,
    sparse_count: int,
    sparse_mode: int,
    pre_tokens: int,
    next_tokens: int,
    cmp_ratio: int,
    return_value: bool,
) -> tuple[Tensor, Tensor]:
    one_of("query_quant_mode", query_quant_mode, (0,))
    one_of("key_quant_mode", key_quant_mode, (0,))
    one_of("layout_key", layout_key, ("PA_BSND",))
    one_of("return_value", return_value, (False,))
    checks.check_least_rank("query", query, 3, "[..., N, D]")
    codes, factors = v4.indexer_dtypes(chip())
    heads, width = query.shape[-2:]
    page_size = expect("key", key, ("pages", "page", 1, width), (codes,)).shape[1]
    _chip.enforce(
        v4.unsupported_indexer(
            chip(), query.dtype, heads, width, page_size, sparse_count, cmp_ratio
        )
    )
    expect("weights", weights, query.shape[:-1], (factors,))
    expect("query_dequant_scale", query_dequant_scale, query.shape[:-1], (factors,))
    expect("key_dequant_scale", key_dequant_scale, key.shape[:-1], (factors,))
    lengths = actual_seq_lengths_query, actual_seq_lengths_key
    inputs = _lengths.batch_keywords(query, *lengths, block_table, layout_query, layout_key, "key")
    plans.expect_plan(metadata, "indexer", heads, lengths[0] if layout_query == "TND" else None)

    inputs |= {"query": query, "key": key, "weights": weights, "compress_ratio": cmp_ratio}
    inputs |= {"query_scale": query_dequant_scale, "key_scale": key_dequant_scale}
    inputs["causal"] = _lengths.is_causal(sparse_mode, pre_tokens, next_tokens)
    inputs["rounding"] = "ascend" if codes == torch.int8 else "fp32"
    indices, _ = _indexers.select(inputs, sparse_count, with_values=False)
    return indices, indices.new_empty(0, dtype=torch.float32)


@operator(
    f"""_C_ascend::npu_vllm_quant_lightning_indexer({_OPERANDS}, int query_quant_mode=0,
    int key_quant_mode=0, {_BATCH}, str layout_key='BSND', {_OPTIONS})
    -> (Tensor sparse_indices, Tensor sparse_values)""",
    chips=v4.CHIPS[v4.VLLM, v4.INDEXER],
    modes="""64 heads on paged keys, which are int8 on A2 and A3, and fp8 on A5. The key lengths
    count tokens, with one key for every `cmp_ratio` of them.""",
    source="vllm-ascend's binding, tiling and caller.",
)
def select_entries_in_place(**given: Any) -> tuple[Tensor, Tensor]:
    expect_contiguous_pages(key=given["key"], key_dequant_scale=given["key_dequant_scale"])
    return select_entries(**given)
