"""Sparse attention as gather, softmax and a weighted sum."""

import torch
from torch import Tensor

from npu_ops.backends.interface import kernel
from npu_ops.formats import fp8
from npu_ops.ops.attention.calls import SPARSE_OPS, SPARSE_OPTIONS, SparseCall

GATHERED_AT_ONCE = 1 << 23


def gather(cache: Tensor, scales: Tensor | None, where: tuple[Tensor, ...]) -> Tensor:
    rows = fp8.to_float(fp8.take(cache, *where))
    if scales is None:
        return rows
    groups: Tensor = rows.unflatten(-1, (scales.shape[-1], -1))
    return (groups * fp8.to_float(fp8.take(scales, *where))[..., None]).flatten(-2)


def softmax(logits: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the weights, and the log of their denominator without the sinks."""
    lse, weights = logits.logsumexp(-1), logits.softmax(-1)
    if sinks is not None:
        weights = weights * (lse - sinks.float()).sigmoid()[..., None]
    return weights, lse.where(lse != torch.inf, torch.nan)  # as the weights are


def _attend(call: SparseCall, block: tuple[int, slice], request: Tensor, end: Tensor) -> None:
    """Shapes are [rows, KV heads, a head's group or the selected keys, channels]."""
    positions, heads = call.indices[block].long(), call.key.shape[2]
    seen = ((positions >= 0) & (positions < end[:, None, None]))[:, :, None]
    slots = call.batch.keys.locate(request[:, None, None], positions * seen[:, :, 0])
    where = *slots, torch.arange(heads, device=call.device)[:, None]

    def products(query: Tensor, key: Tensor, scales: Tensor | None) -> Tensor:
        grouped: Tensor = query[block].float().unflatten(1, (heads, -1))
        return grouped @ gather(key, scales, where).mT

    logits = products(call.query, call.key, call.key_scale)
    if call.query_rope is not None and call.key_rope is not None:
        logits += products(call.query_rope, call.key_rope, None)
    logits = (logits * call.scale).where(seen, -torch.inf)
    weights, lse = softmax(logits, None if call.sinks is None else call.sinks.view(heads, -1))

    values = gather(call.value, call.value_scale, where).where(seen.mT, 0)
    call.out[block] = (weights.where(seen, 0) @ values).flatten(1, 2)
    if call.max_logits is not None:
        call.max_logits[block] = logits.amax(-1).flatten(1)
    if call.lse is not None:
        call.lse[block] = lse.flatten(1)


@kernel(*SPARSE_OPS, supports=SPARSE_OPTIONS)
def attend(call: SparseCall) -> None:
    batch, (_, _, heads, k) = call.batch, call.indices.shape
    if call.has_no_work:
        call.attend_to_nothing()
        return
    rows = batch.rows(call.device)
    per_key = heads * max(call.key.shape[3], call.value.shape[3]) + call.query.shape[2]
    step = max(1, GATHERED_AT_ONCE // (k * per_key))
    for outer in range(batch.queries.outer):
        for first in range(0, batch.queries.inner, step):
            block = outer, slice(first, first + step)
            _attend(call, block, rows.request[block], rows.end[block])
