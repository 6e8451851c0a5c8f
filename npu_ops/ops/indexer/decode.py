"""lightning_indexer_decode, the drop-in for PyPTO's kernel of that name."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.annotations import Count
from npu_ops._core.checks import Integers
from npu_ops._core.op import Arguments, Out, Outputs, Sample, Sampler, op, samples
from npu_ops.batch import Batch, Placement
from npu_ops.formats.keys import BY_DTYPE
from npu_ops.ops.batch_inputs import as_table
from npu_ops.ops.indexer.calls import IndexerCall, IndexerInputs
from npu_ops.ops.indexer.configs import Configs, UnrollList, as_tiling
from npu_ops.ops.indexer.inputs import check_limits
from npu_ops.ops.indexer.random_inputs import decode_inputs, indexer_inputs

_INT8, _FLOAT16 = (torch.int8,), (torch.float16,)


def _prepare(args: Arguments, outputs: Outputs) -> IndexerCall:
    query, query_scale, weights = args.idx_query, args.idx_query_scale, args.idx_weight
    key, key_scale, key_lens = args.idx_key_cache, args.idx_key_scale, args.act_seq_key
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
    block_table = as_table(args.block_table, requests, device)
    each = tokens // requests if requests else 0
    if each * requests != tokens:
        expected = f"the same number of tokens for each of act_seq_key's {requests} requests"
        checks.refuse("idx_query", expected, f"{tokens} tokens")

    queries = Placement(requests, each, False, None, None, "")
    keys = Placement(blocks, block_size, False, block_table, key_lens, "act_seq_key")
    inputs = IndexerInputs(
        Batch(requests, queries, keys, causal=True, key_ranges=None),
        query.view(requests, each, heads, width),
        key,
        weights.view(requests, each, heads),
        query_scale.view(requests, each, heads),
        key_scale,
        "ascend",
        BY_DTYPE[torch.int8],
    )
    check_limits(inputs, "idx_query", "idx_key_cache")
    indices = outputs.allocate("topk_res", (tokens, 1, args.selected_count), torch.int32)
    settings = args.cube_l1_reuse_setting, args.vec_nbuffer_setting
    return IndexerCall(
        inputs, indices, None, True, as_tiling(args.unroll_list, args.tiles, *settings)
    )


@op(
    _prepare,
    out=Out(("topk_res",), parameter="topk_res"),
    schema_order="idx_query idx_query_scale idx_key_cache idx_key_scale idx_weight act_seq_key "
    "block_table selected_count backend",
)
def lightning_indexer_decode(
    idx_query: Tensor,
    idx_query_scale: Tensor,
    idx_key_cache: Tensor,
    idx_key_scale: Tensor,
    idx_weight: Tensor,
    act_seq_key: Integers,
    block_table: Integers,
    topk_res: Tensor | None = None,
    unroll_list: UnrollList | None = None,
    configs: Configs = None,
    selected_count: Count = 2048,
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


@samples(lightning_indexer_decode)
def _samples(sampler: Sampler) -> Iterator[Sample]:
    for key_lens, tokens in (((2500, 0, 131), 2), ((70_000 if sampler.long_rows else 2500, 1), 3)):
        shape: dict[str, Any] = {"heads": sampler.size(64), "head_dim": sampler.size(128)}
        inputs = indexer_inputs(sampler.lengths(*key_lens, most=300), tokens, layout="TND", **shape)
        yield decode_inputs(inputs) | {"selected_count": sampler.size(2048)}
