"""The indexer's formula, a block of rows at a time, followed by a sort."""

from collections.abc import Iterator

import torch
from torch import Tensor

from npu_ops.backends.interface import kernel
from npu_ops.backends.reference.indexer.topk import BLOCK_SCORES, best_positions
from npu_ops.batch import Rows
from npu_ops.formats import fp8, mxfp4
from npu_ops.formats.keys import MXFP4
from npu_ops.ops.indexer.calls import INDEXER_OPTIONS, SELECTING_OPS, IndexerCall, IndexerInputs

# A sum of this many int8 products is exact in fp32.
_EXACT_CHANNELS = 1024


def dot_products(query: Tensor, key: Tensor) -> Tensor:
    """[rows, heads, width] x [rows or 1, keys, width] -> fp32 [rows, heads, keys]."""
    if query.dtype != torch.int8 or query.shape[-1] <= _EXACT_CHANNELS:
        return fp8.to_float(query) @ fp8.to_float(key).mT
    pieces = zip(query.split(_EXACT_CHANNELS, -1), key.split(_EXACT_CHANNELS, -1), strict=True)
    return torch.stack([dot_products(q, k).int() for q, k in pieces]).sum(0).float()


def score(query: Tensor, key: Tensor, weights: Tensor, ascend_rounding: bool) -> Tensor:
    """sum_h weights[h] * relu(query[h] . key[j]), as fp32 [rows, keys]."""
    activations = dot_products(query, key).relu()
    if ascend_rounding:
        weights = weights.half().float()
        activations = (activations / 2048).half().float() * 2048
    # Head by head, because sum() orders its terms by position and equal keys would not tie.
    total = torch.zeros_like(activations[:, 0])
    for head in range(query.shape[1]):
        total += weights[:, head, None] * activations[:, head]
    return total


def _score_block(
    inputs: IndexerInputs, block: tuple[int, slice], request: Tensor, keys: int
) -> Tensor:
    """Score a block of rows against the first `keys` positions of their requests."""
    query, weights = inputs.query[block], fp8.to_float(inputs.weights[block])
    in_groups = inputs.format == MXFP4  # its scales apply before the dot product
    if inputs.query_scale is not None and in_groups:
        query = mxfp4.decode(query, inputs.query_scale[block])
    elif inputs.query_scale is not None:
        weights = weights * fp8.to_float(inputs.query_scale[block])
    # Only packed rows can differ in request; the others share one gather of the keys.
    request = request[:, None] if inputs.batch.queries.packed else request[:1, None]

    rows, heads, width = query.shape
    step = max(1, BLOCK_SCORES // (rows * heads + len(request) * width))
    scores = torch.empty(rows, keys, dtype=torch.float32, device=query.device)
    for first in range(0, keys, step):
        positions = torch.arange(first, min(first + step, keys), device=query.device)
        where = inputs.batch.keys.locate(request, positions[None])
        key = fp8.take(inputs.key[:, :, 0], *where)
        if inputs.key_scale is not None and in_groups:
            key = mxfp4.decode(key, fp8.take(inputs.key_scale[:, :, 0], *where))
        part = score(query, key, weights, inputs.ascend_rounding)
        if inputs.key_scale is not None and not in_groups:
            part *= fp8.to_float(fp8.take(inputs.key_scale[:, :, 0], *where))
        scores[:, first : first + step] = part + 0.0  # -0.0 becomes 0.0
    return scores


def _blocks(inputs: IndexerInputs, rows: Rows) -> Iterator[tuple[tuple[int, slice], int]]:
    """Yield blocks of rows, each with the number of positions to score."""
    keys = inputs.batch.keys
    has_work = inputs.batch.requests and inputs.key.numel() and rows.end.numel()
    for outer in range(inputs.batch.queries.outer if has_work else 0):
        # Reading the lengths on a device would synchronise.
        count = int(rows.end[outer].max()) if rows.end.is_cpu else keys.capacity
        if count > 0:
            step = max(1, BLOCK_SCORES // count)
            for first in range(0, inputs.batch.queries.inner, step):
                yield (outer, slice(first, first + step)), count


@kernel(
    *SELECTING_OPS,
    "lightning_indexer_scores",
    supports=INDEXER_OPTIONS | {"causal", "key_ranges", "return_scores", "compress_ratio"},
)
def run(call: IndexerCall) -> None:
    inputs, device = call.inputs, call.device
    rows = inputs.batch.rows(device)

    def by_row(output: Tensor | None, padding: float) -> Tensor | None:
        if output is None:
            return None
        return output.fill_(padding).view(*rows.end.shape, output.shape[-1])

    indices, kept_scores = by_row(call.indices, -1), by_row(call.scores, -torch.inf)
    for block, keys in _blocks(inputs, rows):
        scores = _score_block(inputs, block, rows.request[block], keys)
        start, end = rows.start[block][:, None], rows.end[block][:, None]
        positions = torch.arange(keys, device=device)

        if indices is None:
            hidden = (positions < start) | (positions >= end)
        else:
            from_start = scores.gather(1, (positions + start).clamp(max=keys - 1))
            best = best_positions(from_start, (end - start)[:, 0], indices.shape[-1], call.sorted)
            hidden = best < 0
            indices[block][:, : best.shape[1]] = (best + start).masked_fill(hidden, -1)
            scores = from_start.gather(1, best.clamp(min=0))
        if kept_scores is not None:
            kept_scores[block][:, : scores.shape[1]] = scores.masked_fill(hidden, -torch.inf)
