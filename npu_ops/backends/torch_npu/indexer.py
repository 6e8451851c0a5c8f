"""npu_lightning_indexer and npu_quant_lightning_indexer. Nothing here reads a tensor's values."""

from typing import Any

import torch
from torch import Tensor

from npu_ops.backends import ascend
from npu_ops.backends.calls.indexer import IndexerCall, IndexerInputs
from npu_ops.backends.interface import Made
from npu_ops.backends.torch_npu import vendor
from npu_ops.chips import HALVES
from npu_ops.layout import Placement
from npu_ops.limits import first_reason

_NO_MASK, _CAUSAL = 0, 3
_PER_TOKEN_AND_HEAD = 0


def _operator(inputs: IndexerInputs) -> str:
    return (
        "npu_lightning_indexer" if inputs.query.dtype in HALVES else "npu_quant_lightning_indexer"
    )


def refusal(call: IndexerCall) -> str | None:
    if ascend.has_no_work(call):
        return None
    assert call.indices is not None
    inputs, chip = call.inputs, vendor.chip()
    dtype, (_, _, heads, width) = inputs.query.dtype, inputs.query.shape
    page_size = None if inputs.batch.keys.table is None else inputs.key.shape[1]
    return first_reason(
        ascend.why_not_indexer(call),
        chip.why_not_indexer(dtype, heads, width, page_size, call.indices.shape[-1]),
        ascend.why_not_key_scale(inputs, tuple(each[2] for each in chip.factors.get(dtype, ()))),
        vendor.why_lacking(_operator(inputs)),
    )


@torch.no_grad()
def run(call: IndexerCall) -> Made | None:
    if ascend.has_no_work(call):
        ascend.select_nothing(call)
        return None
    assert call.indices is not None
    inputs, queries, keys = call.inputs, call.inputs.batch.queries, call.inputs.batch.keys
    query_lens = _lengths(queries)
    options: dict[str, Any] = {
        "actual_seq_lengths_query": query_lens,
        "actual_seq_lengths_key": _lengths(keys),
        "block_table": None if keys.table is None else keys.table.clamp(0, keys.outer - 1).int(),
        "layout_query": _layout(queries),
        "layout_key": _layout(keys),
        "sparse_count": call.indices.shape[-1],
        "sparse_mode": _CAUSAL if inputs.batch.causal else _NO_MASK,
    }
    pair = _laid_out(inputs.query, queries), _laid_out(inputs.key, keys)
    if inputs.query.dtype in HALVES:
        weights = _laid_out(_float_weights(inputs), queries)
        indices, _ = vendor.call(_operator(inputs), *pair, weights, **options)
    else:
        modes = _PER_TOKEN_AND_HEAD, _PER_TOKEN_AND_HEAD
        indices = vendor.call(_operator(inputs), *pair, *_factors(inputs), *modes, **options)

    if query_lens is not None:  # the vendor promises nothing for the rows outside every request
        ends = query_lens[-1] if queries.packed else query_lens[:, None]
        outside = torch.arange(queries.inner, dtype=torch.int32, device=call.device) >= ends
        indices.masked_fill_(outside[..., None, None], -1)
    return Made(indices if call.sorted else ascend.by_rising_position(indices))


def _layout(placement: Placement) -> str:
    if placement.table is not None:
        return "PA_BSND"
    return "TND" if placement.packed else "BSND"


def _laid_out(canonical: Tensor, placement: Placement) -> Tensor:
    return canonical[0] if placement.packed else canonical


def _lengths(placement: Placement) -> Tensor | None:
    """int32, clamped so that the kernel stays inside the tensor, and for TND cumulative."""
    if placement.lens is None:
        return None
    lens = placement.lens.clamp(0, placement.capacity)
    return (lens.cumsum(0).clamp(max=placement.capacity) if placement.packed else lens).int()


def _float_weights(inputs: IndexerInputs) -> Tensor:
    dtypes = vendor.chip().float_weights(inputs.query.dtype)
    if inputs.query_scale is None and inputs.weights.dtype in dtypes:
        return inputs.weights
    return ascend.head_product(inputs, dtypes[-1])


def _factors(inputs: IndexerInputs) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weights and the two scales, in the dtypes that go with the key scale's."""
    given = inputs.key_scale
    choices = vendor.chip().factors[inputs.query.dtype]
    dtypes = next(each for each in choices if given is None or given.dtype == each[2])
    weights, query_scale = ascend.head_factors(inputs, dtypes[0], dtypes[1])
    queries, keys = inputs.batch.queries, inputs.batch.keys
    key_scale = _laid_out(ascend.key_scale(inputs, dtypes[2]), keys)
    return _laid_out(weights, queries), _laid_out(query_scale, queries), key_scale
