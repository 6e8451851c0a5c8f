"""lightning_indexer_decode_compute, for users' own PyPTO graphs."""

from collections.abc import Sequence
from typing import Any

from npu_ops._core import checks
from npu_ops.backends.pypto import embedded
from npu_ops.ops.indexer import configs as indexer_configs


def lightning_indexer_decode_compute(
    idx_query: Any,
    idx_query_scale: Any,
    idx_key_cache: Any,
    idx_key_scale: Any,
    idx_weight: Any,
    act_seq_key: Any,
    block_table: Any,
    topk_res: Any,
    unroll_list: Sequence[int] | None = None,
    configs: object | None = None,
    selected_count: int = 2048,
) -> None:
    """Add our `lightning_indexer_decode` kernel to the PyPTO graph that is being traced.

    The arguments are that op's, as contiguous `pypto.Tensor`s with int32 lengths and table. The
    numbers of tokens, requests, blocks and table entries may be dynamic. Compile the graph with the
    runtime option `stitch_function_max_num` (we use 128), or its steps may run one at a time.

    Raises:
        ParametersInvalid: For a bad argument, or a shape that the kernel does not take.
        BackendUnavailable: Without pypto.
    """
    tiling = indexer_configs.from_schema(*indexer_configs.for_schema(unroll_list, configs))
    tensors = {
        "idx_query": idx_query,
        "idx_query_scale": idx_query_scale,
        "idx_key_cache": idx_key_cache,
        "idx_key_scale": idx_key_scale,
        "idx_weight": idx_weight,
        "act_seq_key": act_seq_key,
        "block_table": block_table,
        "topk_res": topk_res,
    }
    embedded.trace_decode(tensors, tiling, checks.as_count("selected_count", selected_count))
