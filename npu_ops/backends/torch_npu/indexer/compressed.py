"""Selects among compressed keys, with DeepSeek-V4's indexer."""

import functools
from typing import Any

from torch import Tensor

from npu_ops._core.constraints import first_reason
from npu_ops.backends.ascend import operands, v4
from npu_ops.backends.torch_npu import batch, caches, extensions, heads, vendor
from npu_ops.ops.indexer.calls import IndexerCall

_PER_TOKEN_AND_HEAD = {"query_quant_mode": 0, "key_quant_mode": 0}


def _limits(call: IndexerCall, namespace: str = v4.VLLM) -> str | None:
    """Both namespaces have the same."""
    assert call.indices is not None
    inputs, chip, keys = call.inputs, vendor.chip(), call.inputs.batch.keys
    if keys.table is None:
        return "it takes compressed keys only in pages"
    count, width = inputs.query.shape[2:]
    sizes = max(count, v4.INDEX_HEADS), width, keys.inner, call.indices.shape[-1], keys.ratio
    return first_reason(
        v4.unsupported_indexer(chip, inputs.query.dtype, *sizes),
        operands.unsupported_key_scale(inputs, v4.indexer_dtypes(chip)[1:]),
    )


def fits(call: IndexerCall) -> bool:
    return _limits(call) is None


def unsupported_reason(call: IndexerCall) -> str | None:
    return extensions.unsupported_reason(v4.INDEXER, functools.partial(_limits, call))


def select(call: IndexerCall, options: dict[str, Any]) -> Tensor:
    """`options` describe the batch and the count, as torch_npu's indexers take them too."""
    inputs, (queries, keys) = call.inputs, call.inputs.batch[1:3]
    namespace = extensions.namespace_for(v4.INDEXER, functools.partial(_limits, call))
    options = options | _PER_TOKEN_AND_HEAD | {"cmp_ratio": keys.ratio}
    table, dtype = options.pop("block_table"), v4.indexer_dtypes(vendor.chip())[1]
    metadata = extensions.plan(
        namespace,
        v4.INDEXER,
        num_heads_q=v4.INDEX_HEADS,
        num_heads_k=1,
        head_dim=inputs.query.shape[3],
        batch_size=inputs.batch.requests,
        max_seqlen_q=queries.inner,
        max_seqlen_k=batch.most_tokens(keys),
        device=str(call.device),
        **options,
    )
    query, weights, query_scale = (
        batch.laid_out(heads.padded(each, v4.INDEX_HEADS), queries)
        for each in (inputs.query, *operands.head_factors(inputs, dtype, dtype))
    )
    indices: Tensor = extensions.call(
        namespace,
        v4.INDEXER,
        query=query,
        key=caches.with_whole_pages(inputs.key),
        weights=weights,
        query_dequant_scale=query_scale,
        key_dequant_scale=caches.with_whole_pages(operands.key_scale(inputs, dtype)),
        block_table=table,
        metadata=metadata,
        **options,
    )[0]
    return indices
