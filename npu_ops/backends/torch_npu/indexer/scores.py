"""Every index score, from two matrix products. No operator of the vendor's returns them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from npu_ops.backends.interface import kernel
from npu_ops.backends.torch_npu import batch, caches, vendor
from npu_ops.backends.torch_npu.indexer.topk import best_positions
from npu_ops.batch import Placement
from npu_ops.formats.keys import MXFP4
from npu_ops.ops.indexer.calls import INDEXER_OPTIONS, IndexerCall, IndexerInputs

OPTIONS = INDEXER_OPTIONS | {"causal", "key_ranges", "return_scores", "compress_ratio"}
_FLOATS_AT_ONCE = 1 << 27  # of gathered keys, and of products


def unsupported_reason(call: IndexerCall) -> str | None:
    takes = call.inputs.format != MXFP4 or call.has_no_work
    return None if takes else "it takes no MXFP4 keys"


@kernel("lightning_indexer_scores", supports=OPTIONS, unsupported_reason=unsupported_reason)
def run(call: IndexerCall) -> None:
    """Also selects, for the calls that the vendor's indexers cannot serve."""
    if call.has_no_work:
        call.select_nothing()
        return
    inputs, keys = call.inputs, call.inputs.batch.keys
    if call.indices is not None and call.indices.shape[-1] > keys.capacity:
        call.select_nothing()
    # The rows of a group share their keys. Only the device knows which packed rows do.
    outer, inner = inputs.query.shape[:2]
    groups = (
        (inner, 1) if inputs.batch.queries.packed and inputs.batch.requests > 1 else (outer, inner)
    )
    request, end = batch.requests_and_ends(inputs.batch, batch.lengths(inputs.batch), call.device)
    request, end, start = request.reshape(groups)[:, 0], end.reshape(*groups, 1), None
    if (ranges := inputs.batch.key_ranges) is not None:
        start, limit = ranges.clamp(0, keys.capacity).int().reshape(*groups, 2).chunk(2, -1)
        end = end.minimum(limit)
    positions = torch.arange(keys.capacity, dtype=torch.int32, device=call.device)

    for block, scores in _scored_blocks(inputs, request, groups):
        hidden = positions >= end[block]
        if start is not None:
            hidden |= positions < start[block]
        if call.indices is not None:
            best = best_positions(scores, hidden, call.indices.shape[-1], call.sorted)
            call.indices.view(*groups, -1)[block][..., : keys.capacity] = best
            if call.scores is not None:
                scores, hidden = scores.gather(-1, best.clamp(min=0).long()), best < 0
        if call.scores is not None:
            kept = scores.masked_fill(hidden, -torch.inf)
            call.scores.view(*groups, -1)[block][..., : keys.capacity] = kept


def _scored_blocks(
    inputs: IndexerInputs, request: Tensor, groups: tuple[int, int]
) -> Iterator[tuple[tuple[slice, slice], Tensor]]:
    """Yield blocks of [groups, rows], with their float32 scores for every position."""
    keys, (heads, width) = inputs.batch.keys, inputs.query.shape[2:]
    weights = vendor.to_float(inputs.weights)
    if inputs.query_scale is not None:
        weights = weights * vendor.to_float(inputs.query_scale)
    if inputs.ascend_rounding:
        weights = weights.half().float()
    weights = weights.reshape(*groups, 1, heads)
    query = vendor.to_float(inputs.query).reshape(*groups, heads, width)

    per_key = max(1, _FLOATS_AT_ONCE // keys.capacity)
    row_step = min(groups[1], max(1, per_key // heads))
    group_step = max(1, per_key // max(width, row_step * heads))
    for first_group in range(0, groups[0], group_step):
        some = slice(first_group, first_group + group_step)
        key, key_scale = _keys_of(inputs, request[some], some)
        for first_row in range(0, groups[1], row_step):
            block = some, slice(first_row, first_row + row_step)
            products = torch.bmm(query[block].flatten(1, 2), key.mT).relu_()
            if inputs.ascend_rounding:
                products = (products * (1 / 2048)).half().float() * 2048
            by_row = products.view(-1, heads, keys.capacity)
            scores = torch.bmm(weights[block].flatten(0, 1), by_row).view(
                len(key), -1, keys.capacity
            )
            yield block, scores if key_scale is None else scores * key_scale.mT


def _keys_of(inputs: IndexerInputs, request: Tensor, some: slice) -> tuple[Tensor, Tensor | None]:
    """Return these requests' keys and their scales, as float32 [requests, capacity, width or 1]."""
    keys = inputs.batch.keys
    pages = None
    if keys.table is not None:
        pages = keys.table.index_select(0, request).clamp(0, keys.outer - 1).int()

    def of(cache: Tensor) -> Tensor:
        if pages is not None:
            rows = caches.gather_pages(cache, pages.flatten())
        elif keys.packed and inputs.batch.requests > 1:
            rows = _packed_keys(cache, keys, request)
        else:
            rows = cache[some]
        return vendor.to_float(rows).reshape(len(request), keys.capacity, -1)

    return of(inputs.key), None if inputs.key_scale is None else of(inputs.key_scale[..., None])


def _packed_keys(cache: Tensor, keys: Placement, request: Tensor) -> Tensor:
    positions = torch.arange(keys.capacity, device=cache.device)
    places = torch.broadcast_tensors(*keys.locate(request[:, None].long(), positions))
    return caches.gather(cache, *(each.flatten() for each in places))
