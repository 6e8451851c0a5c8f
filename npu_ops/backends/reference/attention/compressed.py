"""Attention over two caches: gather both, and take one softmax and one weighted sum."""

import torch
from torch import Tensor

from npu_ops.backends.interface import kernel
from npu_ops.backends.reference.attention.sparse import GATHERED_AT_ONCE, gather, softmax
from npu_ops.batch import Rows
from npu_ops.ops.attention.calls import COMPRESSED_OPTIONS, CompressedCall, KeySource


def _most_seen(source: KeySource, rows: Rows) -> int:
    if source.indices is None and rows.end.is_cpu:  # on a device, reading would synchronise
        return int((rows.end - rows.start).max())
    return source.most_rows


def _take(
    source: KeySource, rows: Rows, count: int, block: tuple[int, slice]
) -> tuple[Tensor, Tensor]:
    """Return float32 [queries, count, D], and which of those rows each query sees."""
    request, start, end = (each[block][:, None] for each in rows)
    if source.indices is None:
        positions = start + torch.arange(count, device=start.device)
    else:
        positions = source.indices[block][:, 0].long()
    seen = (positions >= start) & (positions < end)
    where = source.batch.keys.locate(request, positions * seen)
    values, scales, rope = (None if x is None else x[:, :, 0] for x in source.rows)
    parts = [gather(x, y, where) for x, y in ((values, scales), (rope, None)) if x is not None]
    return torch.cat(parts, -1).where(seen[..., None], 0), seen


@kernel("compressed_attention", supports=COMPRESSED_OPTIONS)
def attend(call: CompressedCall) -> None:
    if call.has_no_work:
        call.attend_to_nothing()
        return
    outers, inners, heads, width = call.query.shape
    sources = [(x, rows := x.batch.rows(call.device), _most_seen(x, rows)) for x in call.sources]
    most = max(1, sum(count for _, _, count in sources))
    step = max(1, GATHERED_AT_ONCE // (most * (heads + width)))
    for block in ((x, slice(y, y + step)) for x in range(outers) for y in range(0, inners, step)):
        taken = [_take(*source, block) for source in sources]
        keys, seen = (torch.cat(parts, 1) for parts in zip(*taken, strict=True))
        logits = call.query[block].float() @ keys.mT * call.scale
        weights, lse = softmax(logits.where(seen[:, None], -torch.inf), call.sinks)
        call.out[block] = weights.where(seen[:, None], 0) @ keys
        if call.lse is not None:
            call.lse[block] = lse
