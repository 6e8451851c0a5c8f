"""The indexer over a context whose pages are spread across ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import npu_ops
from npu_ops._core import checks
from npu_ops._core.checks import Integers
from npu_ops._core.op import convert
from npu_ops._core.outputs import check_output, copy_to_out
from npu_ops.backends.ascend.operands import rising_order
from npu_ops.distributed.ranks import Ranks, batch_arguments
from npu_ops.distributed.shard import Shard, of_whole_requests
from npu_ops.ops.indexer.inputs import check_and_convert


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
    given = dict(locals())
    ranks = Ranks(given.pop("group"), checks.as_tensor("query", query).device)
    with ranks.cross_rank_check("lightning_indexer") as common:
        args = convert("lightning_indexer", **given)
        inputs, row_shape = check_and_convert(args)
        check_output("out", out, (*row_shape, args.top_k), torch.int32, query)
        common |= batch_arguments(inputs.batch, query, args.layout)
        common |= {"top_k": args.top_k, "sorted": args.sorted, "rounding": args.rounding}

        batch, shard = of_whole_requests(inputs.batch), Shard(ranks.rank, ranks.count, key.shape[1])
        if ranks.checks_values:
            batch.check_values()
        ranges = shard.held_before(torch.stack(batch.rows(query.device)[1:], -1).int())
        args.query_lens, args.block_table = batch.queries.lens, inputs.batch.keys.table
        args.key_lens = shard.held_before(batch.keys.lengths(query.device).int())
        args.key_ranges = ranges[0] if args.layout == "TND" else ranges
        local: Any = vars(args) | {"causal": False, "return_scores": True, "out": None}
        local["sorted"] = not query.is_cpu  # whichever is cheaper
        places, scores = npu_ops.lightning_indexer(**local)
    positions = shard.in_request(places).where(places >= 0, checks.INT32_MAX)
    candidates = (each.movedim(0, -2).flatten(-2) for each in ranks.gather(positions, scores))
    indices, scores = _best(*candidates, k=args.top_k, sorted=args.sorted)
    indices = copy_to_out(indices, out)
    return (indices, scores) if args.return_scores else indices


def _best(positions: Tensor, scores: Tensor, *, k: int, sorted: bool) -> tuple[Tensor, Tensor]:
    """In rising position, with the padding last, `topk` breaks ties as one device does."""
    order = rising_order(positions) if positions.device.type == "npu" else positions.argsort()
    positions, scores = positions.gather(-1, order), scores.gather(-1, order)
    chosen = npu_ops.topk(
        scores, k, (positions != checks.INT32_MAX).sum(-1, dtype=torch.int32), sorted=sorted
    )
    found, chosen = chosen >= 0, chosen.long().clamp(min=0)
    return positions.gather(-1, chosen).where(found, -1), scores.gather(-1, chosen).where(
        found, -torch.inf
    )
