"""lightning_indexer_decode, the drop-in for PyPTO's kernel of that name."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops._core import op as library
from npu_ops._core.checks import Integers
from npu_ops._core.op import Run
from npu_ops.layout import Batch, Placement, as_table
from npu_ops.ops.indexer import configs as indexer_configs
from npu_ops.ops.indexer.calls import IndexerCall, IndexerInputs
from npu_ops.ops.indexer.configs import Sizes
from npu_ops.ops.indexer.inputs import check_limits

_INT8, _FLOAT16 = (torch.int8,), (torch.float16,)


def lightning_indexer_decode(
    idx_query: Tensor,
    idx_query_scale: Tensor,
    idx_key_cache: Tensor,
    idx_key_scale: Tensor,
    idx_weight: Tensor,
    act_seq_key: Integers,
    block_table: Integers,
    topk_res: Tensor | None = None,
    unroll_list: Sequence[int] | None = None,
    configs: object | None = None,
    selected_count: int = 2048,
    *,
    backend: str | None = None,
) -> Tensor:
    """Select each new token's best keys from a paged int8 cache, rounding as Ascend does.

    This is `lightning_indexer` with causal=True and rounding="ascend", for B requests that each
    have t / B new tokens.

    Args:
        idx_query: int8 [t, N, D].
        idx_query_scale: float16 [t, N].
        idx_key_cache: int8 [blocks, block_size, 1, D].
        idx_key_scale: float16 [blocks, block_size, 1].
        idx_weight: float16 [t, N].
        act_seq_key: [B]: each request's keys, its new tokens included.
        block_table: [B, pages]: each request's blocks, in order.
        topk_res: int32 [t, 1, selected_count]; if given, it receives the result.
        unroll_list, configs: Tiling for the pypto back end, which never changes the result.
            `configs` is a LightningIndexerConfigs or any object with its fields.
        selected_count: The number of positions in each result row.
        backend: Forces a back end.

    Returns:
        int32 [t, 1, selected_count]: positions in the request by falling score, then -1.

    Raises:
        ParametersInvalid: For a bad argument, before anything is written.
        BackendUnavailable: If a forced back end cannot serve the call.
    """
    arguments = (
        checks.as_tensor("idx_query", idx_query),
        checks.as_tensor("idx_query_scale", idx_query_scale),
        checks.as_tensor("idx_key_cache", idx_key_cache),
        checks.as_tensor("idx_key_scale", idx_key_scale),
        checks.as_tensor("idx_weight", idx_weight),
        checks.as_tensor("act_seq_key", checks.as_integers("act_seq_key", act_seq_key, idx_query)),
        checks.as_tensor("block_table", checks.as_integers("block_table", block_table, idx_query)),
        checks.as_count("selected_count", selected_count),
        dispatch.as_backend_name(backend),
        *indexer_configs.for_schema(unroll_list, configs),
    )
    if topk_res is None:
        indices: Tensor = _op(*arguments)
        return indices
    _into_op(checks.as_tensor("topk_res", topk_res), *arguments)
    return topk_res


def _decode(
    run: Run,
    out: Tensor | None,
    query: Tensor,
    query_scale: Tensor,
    key: Tensor,
    key_scale: Tensor,
    weights: Tensor,
    key_lens: Tensor,
    block_table: Tensor,
    top_k: int,
    backend: str | None,
    *tiling: Sizes,
) -> Tensor:
    device = query.device
    checks.check_rank("idx_query", query, 3, "[t, N, D]")
    checks.check_kind("idx_query", query, _INT8, device)
    tokens, heads, width = query.shape
    checks.check_tensor("idx_query_scale", query_scale, (tokens, heads), _FLOAT16, device)
    checks.check_tensor("idx_weight", weights, (tokens, heads), _FLOAT16, device)

    checks.check_rank("idx_key_cache", key, 4, "[blocks, block_size, 1, D]")
    blocks, block_size, _, _ = key.shape
    checks.check_tensor("idx_key_cache", key, (blocks, block_size, 1, width), _INT8, device)
    checks.check_tensor("idx_key_scale", key_scale, (blocks, block_size, 1), _FLOAT16, device)

    checks.check_rank("act_seq_key", key_lens, 1, "[B]")
    checks.check_kind("act_seq_key", key_lens, checks.INDEX_DTYPES, device)
    requests = key_lens.shape[0]
    block_table = as_table(block_table, requests, device)
    each = tokens // requests if requests else 0
    if each * requests != tokens:
        expected = f"the same number of tokens for each of act_seq_key's {requests} requests"
        checks.refuse("idx_query", expected, f"{tokens} tokens")
    checks.check_count("selected_count", top_k)

    queries = Placement(requests, each, False, None, None, "")
    keys = Placement(blocks, block_size, False, block_table, key_lens, "act_seq_key")
    inputs = IndexerInputs(
        Batch(requests, queries, keys, causal=True, key_ranges=None),
        query.view(requests, each, heads, width),
        key,
        weights.view(requests, each, heads),
        query_scale.view(requests, each, heads),
        key_scale,
        ascend_rounding=True,
    )
    check_limits(inputs, "idx_query", "idx_key_cache")
    read = query, query_scale, key, key_scale, weights, key_lens, block_table
    indices = library.output("topk_res", out, (tokens, 1, top_k), torch.int32, query, read)
    call = IndexerCall(inputs, indices, None, True, indexer_configs.from_schema(*tiling))
    [indices] = library.filled(run("lightning_indexer_decode", call, backend), indices)
    return library.deliver(indices, out)


_ARGUMENTS = (
    "Tensor idx_query, Tensor idx_query_scale, Tensor idx_key_cache, Tensor idx_key_scale, "
    "Tensor idx_weight, Tensor act_seq_key, Tensor block_table, SymInt selected_count=2048, "
    f"str? backend=None, {indexer_configs.SCHEMA}"
)
_op = library.register("lightning_indexer_decode", _ARGUMENTS, "Tensor", _decode, outs=1)
_into_op = library.register_into(
    "lightning_indexer_decode", "Tensor(a!) topk_res", _ARGUMENTS, _decode
)
