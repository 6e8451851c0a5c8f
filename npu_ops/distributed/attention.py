"""Sparse attention over a context whose pages are spread across ranks."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

import npu_ops
from npu_ops._core import checks
from npu_ops._core.checks import Integers
from npu_ops._core.op import convert
from npu_ops._core.outputs import check_output, copy_to_out
from npu_ops.distributed.ranks import Ranks, batch_arguments
from npu_ops.distributed.shard import Shard, of_whole_requests
from npu_ops.layout import from_canonical
from npu_ops.ops.attention.inputs import check_and_convert


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    indices: Integers,
    scale: float,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    query_lens: Integers | None = None,
    key_lens: Integers | None = None,
    block_table: Integers | None = None,
    layout: str = "BSND",
    causal: bool = True,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    group: ProcessGroup | None = None,
    backend: str | None = None,
    rounding: str = "fp32",
) -> Any:
    """`npu_ops.sparse_attention` over all ranks' pages. Every rank gets the whole result.

    Each rank attends to the selected rows that it holds, and sends that output and its lse.
    """
    given = dict(locals())
    ranks = Ranks(given.pop("group"), checks.as_tensor("query", query).device)
    with ranks.cross_rank_check("sparse_attention") as common:
        args = convert("sparse_attention", **given)
        call, shape = check_and_convert(args), (*query.shape[:-1], value.shape[-1])
        check_output("out", out, shape, query.dtype, query)
        common |= batch_arguments(call.batch, query, call.layout)
        common |= {"indices' last axis": call.indices.shape[3], "value's last axis": shape[-1]}
        common |= {"scale": call.scale, "sinks": sinks}

        batch, shard = of_whole_requests(call.batch), Shard(ranks.rank, ranks.count, key.shape[1])
        if ranks.checks_values:
            call._replace(batch=batch).check_values()
        positions, end = call.indices, batch.rows(query.device).end[..., None, None]
        seen = (positions >= 0) & (positions < end)
        own = seen & shard.holds(positions)
        args.indices = from_canonical(shard.held_before(positions).where(own, -1), call.layout)
        args.query_lens, args.block_table = batch.queries.lens, call.batch.keys.table
        args.key_lens = shard.held_before(batch.keys.lengths(query.device).int())
        local: Any = vars(args) | {"causal": False, "sinks": None, "return_lse": True, "out": None}
        part, lse = npu_ops.sparse_attention(**local)
    lses, outs = ranks.gather(lse, part)
    whole = lse = lses.logsumexp(0)
    if sinks is not None:
        whole = lse.logaddexp(
            sinks.detach().float()[:, None] if call.layout == "BNSD" else sinks.detach().float()
        )
    merged = torch.zeros(shape, dtype=torch.float32, device=query.device)
    for own_lse, each in zip(lses[..., None], outs, strict=True):
        merged += ((own_lse - whole[..., None]).exp() * each).where(own_lse != -torch.inf, 0)
    # A rank whose logits are all -inf adds nothing, but if every rank's are, there is no softmax.
    has_keys = seen.any(-1).repeat_interleave(call.query.shape[2] // seen.shape[2], 2)
    undefined = from_canonical(has_keys, call.layout) & (lse == -torch.inf)
    merged.masked_fill_(undefined[..., None], torch.nan)
    result = copy_to_out(merged.to(query.dtype), out)
    return (result, lse) if args.return_lse else result
