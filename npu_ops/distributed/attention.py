"""Sharded sparse attention."""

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
from npu_ops.layout import from_canonical
from npu_ops.ops.attention import inputs as sparse_inputs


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
) -> Any:
    """`npu_ops.sparse_attention` over all ranks' pages. Every rank gets the whole result.

    Each rank attends to the selected rows that it holds, and sends that output and its lse.
    """
    ranks = Ranks(group, checks.as_tensor("query", query).device)
    with ranks.agreeing("sparse_attention") as facts:
        parts, integers = (
            (query_rope, key_rope, key_scale, value_scale),
            (query_lens, key_lens, block_table),
        )
        given: Any = sparse_inputs.for_schema(
            query, key, value, indices, scale, parts, integers, layout, causal, sinks
        )
        call = sparse_inputs.check_and_convert(*given)
        shape, return_lse = (
            (*query.shape[:-1], value.shape[-1]),
            checks.as_flag("return_lse", return_lse),
        )
        library.check_output(
            "out", checks.as_optional_tensor("out", out), shape, query.dtype, query
        )
        facts |= facts_of(call.batch, query, call.layout)
        facts |= {"indices' last axis": call.indices.shape[3], "value's last axis": shape[-1]}
        facts |= {"scale": call.scale, "sinks": sinks}

        batch, shard = of_whole_requests(call.batch), Shard(ranks.rank, ranks.count, key.shape[1])
        if ranks.checks_values:
            call._replace(batch=batch).check_values()
        positions, end = call.indices, batch.rows(query.device).end[..., None, None]
        seen = (positions >= 0) & (positions < end)
        own = seen & shard.holds(positions)
        part, lse = npu_ops.sparse_attention(
            query,
            key,
            value,
            from_canonical(shard.held_before(positions).where(own, -1), call.layout),
            scale,
            query_rope=query_rope,
            key_rope=key_rope,
            key_scale=key_scale,
            value_scale=value_scale,
            query_lens=batch.queries.lens,
            key_lens=shard.held_before(batch.keys.lengths(query.device)),
            block_table=call.batch.keys.table,
            layout=layout,
            causal=False,
            return_lse=True,
            backend=backend,
        )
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
    result = library.deliver(merged.to(query.dtype), out)
    return (result, lse) if return_lse else result
