"""The sharded indexer."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import npu_ops
from npu_ops._core import checks
from npu_ops._core import op as library
from npu_ops._core.checks import Integers
from npu_ops.distributed.ranks import Ranks, facts_of
from npu_ops.distributed.shard import Shard, of_whole_requests
from npu_ops.layout import LAYOUTS
from npu_ops.ops.indexer import inputs as indexer_inputs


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
    layout: str = "BSND",
    top_k: int = 2048,
    causal: bool = True,
    key_ranges: Integers | None = None,
    sorted: bool = True,
    rounding: str = "fp32",
    return_scores: bool = False,
    out: Tensor | None = None,
    group: ProcessGroup | None = None,
    backend: str | None = None,
) -> Any:
    """`npu_ops.lightning_indexer` over all ranks' pages. Every rank gets the whole result.

    Each rank sends its own best `top_k`, at 8 bytes each.
    """
    ranks = Ranks(group, checks.as_tensor("query", query).device)
    with ranks.agreeing("lightning_indexer") as facts:
        scales, integers = (query_scale, key_scale), (query_lens, key_lens, block_table, key_ranges)
        given: Any = indexer_inputs.for_schema(
            query, key, weights, scales, integers, layout, causal, rounding
        )
        inputs, row_shape = indexer_inputs.check_and_convert(*given)
        layout, top_k = checks.as_choice("layout", layout, LAYOUTS), checks.as_count("top_k", top_k)
        sorted, return_scores = (
            checks.as_flag("sorted", sorted),
            checks.as_flag("return_scores", return_scores),
        )
        out = checks.as_optional_tensor("out", out)
        library.check_output("out", out, (*row_shape, top_k), torch.int32, query)
        facts |= facts_of(inputs.batch, query, layout)
        facts |= {"top_k": top_k, "sorted": sorted, "rounding": inputs.ascend_rounding}

        batch, shard = of_whole_requests(inputs.batch), Shard(ranks.rank, ranks.count, key.shape[1])
        if ranks.checks_values:
            batch.check_values()
        ranges = shard.held_before(torch.stack(batch.rows(query.device)[1:], -1))
        places, scores = npu_ops.lightning_indexer(
            query,
            key,
            weights,
            query_scale=query_scale,
            key_scale=key_scale,
            query_lens=batch.queries.lens,
            key_lens=shard.held_before(batch.keys.lengths(query.device)),
            block_table=inputs.batch.keys.table,
            layout=layout,
            top_k=top_k,
            causal=False,
            key_ranges=ranges[0] if layout == "TND" else ranges,
            sorted=not query.is_cpu,  # whichever is cheaper
            rounding=rounding,
            return_scores=True,
            backend=backend,
        )
    positions = shard.in_request(places).where(places >= 0, checks.INT32_MAX)
    candidates = (each.movedim(0, -2).flatten(-2) for each in ranks.gather(positions, scores))
    indices, scores = _best(*candidates, k=top_k, sorted=sorted)
    indices = library.deliver(indices, out)
    return (indices, scores) if return_scores else indices


def _best(positions: Tensor, scores: Tensor, *, k: int, sorted: bool) -> tuple[Tensor, Tensor]:
    """In rising position, with the padding last, `topk` breaks ties as one device does."""
    positions, order = positions.sort()
    scores = scores.gather(-1, order)
    chosen = npu_ops.topk(scores, k, (positions != checks.INT32_MAX).sum(-1), sorted=sorted)
    found, chosen = chosen >= 0, chosen.long().clamp(min=0)
    return positions.gather(-1, chosen).where(found, -1), scores.gather(-1, chosen).where(
        found, -torch.inf
    )
