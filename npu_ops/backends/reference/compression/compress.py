"""The compressor's formula, for every entry that the new tokens finish."""

import torch
from torch import Tensor

from npu_ops.backends.interface import kernel
from npu_ops.backends.reference.indexer.prolog import rope
from npu_ops.backends.reference.kv_cache.codec import butterflies
from npu_ops.backends.reference.kv_cache.write import put, write_packed
from npu_ops.formats.fp8 import take
from npu_ops.ops.compression.calls import COMPRESS_OPTIONS, CompressCall
from npu_ops.ops.kv_cache.calls import PackedWriteCall


def pool(call: CompressCall, members: Tensor, exists: Tensor) -> Tensor:
    """[entries, series * ratio, the state's width] -> [entries, D]."""
    width = call.norm_weight.shape[0]
    groups = members.unflatten(1, (call.series, -1)).unflatten(-1, (2, call.series, width))
    values, logits = torch.cat([groups[:, i, :, :, i] for i in range(call.series)], 1).unbind(2)
    weights = logits.where(exists[..., None], -torch.inf).softmax(1)
    return (weights * values.where(exists[..., None], 0)).sum(1)


def finish(call: CompressCall, pooled: Tensor, position: Tensor) -> Tensor:
    """The norm, rope and the Hadamard transform."""
    x = pooled * (pooled.square().mean(-1, True) + call.eps).rsqrt() * call.norm_weight.float()
    angles = position.float()[:, None] * call.inv_freq.float()
    first = x.shape[-1] - 2 * angles.shape[-1]
    x = torch.cat([x[:, :first], rope(x[:, first:], angles.cos(), angles.sin(), True)], -1)
    return butterflies(x) * x.shape[-1] ** -0.5 if call.hadamard else x


def _write_entries(call: CompressCall, new: Tensor, request: Tensor, end: Tensor) -> None:
    # As many tokens as could finish an entry, so that no shape depends on the lengths.
    finishes = (end > 0) & (end % call.ratio == 0)
    most = min(len(end), len(end) // call.ratio + call.batch.requests)
    last = finishes.float().topk(most).indices
    request, end, finishes = request[last], end[last], finishes[last]

    back = torch.arange(-call.series * call.ratio, 0, device=call.device)
    positions = end[:, None] + back
    start = call.batch.keys.tokens(call.device) - call.batch.queries.lengths(call.device)
    kept = take(call.state, *call.state_pages.locate(request[:, None], positions.clamp(min=0)))
    is_new = (positions >= start[request][:, None])[..., None]
    members = new[(last[:, None] + back + 1).clamp(min=0)].where(is_new, kept)
    entries = finish(call, pool(call, members, positions >= 0), end - call.ratio)

    pages = call.cache_pages
    page, place = pages.locate(request, (end // call.ratio - 1).clamp(0, pages.capacity - 1))
    slots = (page * pages.inner + place).where(finishes, -1)
    write_packed(PackedWriteCall(call.cache, slots, entries[:, None], call.power_of_two))


@kernel("compress", supports=COMPRESS_OPTIONS)
def compress(call: CompressCall) -> None:
    if call.has_no_work:
        return
    request, _, end = (each.flatten() for each in call.batch.rows(call.device))
    position = (end - 1).clamp(min=0)
    logits = call.logits.flatten(0, 1).float() + call.position_bias.float()[position % call.ratio]
    new = torch.cat([call.values.flatten(0, 1).float(), logits], -1)
    if call.cache.values.numel() and call.cache_pages.capacity:
        _write_entries(call, new, request, end)

    table, page_size = call.state_pages.table, call.state_pages.inner
    assert table is not None
    page = table[request, position // page_size].long()
    page = page.where((end > 0) & (page > 0), -1)
    put(call.state, torch.stack([page, position % page_size], 1), new)
