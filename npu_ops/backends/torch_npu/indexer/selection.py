"""Selects with the vendor's lightning indexers, or else from every score."""

import warnings
from typing import Any

import torch
from torch import Tensor

from npu_ops._core.constraints import first_reason
from npu_ops.backends.ascend import operands
from npu_ops.backends.ascend.chips import HALVES, INDEXER, QUANTISED_INDEXER
from npu_ops.backends.interface import AllocatedOutputs, kernel
from npu_ops.backends.torch_npu import batch, caches, heads, vendor
from npu_ops.backends.torch_npu.indexer import compressed, scores, topk
from npu_ops.ops.indexer.calls import SELECTING_OPS, IndexerCall, IndexerInputs

_PER_TOKEN_AND_HEAD = 0


def _operator(inputs: IndexerInputs) -> str:
    return INDEXER if inputs.query.dtype in HALVES else QUANTISED_INDEXER


def _heads(inputs: IndexerInputs) -> int:
    return heads.fitted(inputs.query.shape[2], vendor.chip().indexer_heads(inputs.query.dtype))


def _unsupported_reason(call: IndexerCall) -> str | None:
    if not _needs_scores(call):
        return None
    return scores.unsupported_reason(call) or topk.unsupported_length(
        call.inputs.batch.keys.capacity
    )


def _needs_scores(call: IndexerCall | None) -> bool:
    if call is None or call.has_no_work:
        return False
    return not _is_plain(call) or _vendors_reason(call) is not None


def _is_plain(call: IndexerCall) -> bool:
    return call.scores is None and call.inputs.batch.key_ranges is None


def _vendors_reason(call: IndexerCall) -> str | None:
    if call.inputs.batch.keys.ratio != 1:
        return compressed.unsupported_reason(call)
    assert call.indices is not None
    inputs, chip = call.inputs, vendor.chip()
    dtype, width, page_size = (
        inputs.query.dtype,
        inputs.query.shape[3],
        batch.page_size(inputs.batch),
    )
    return first_reason(
        chip.unsupported_indexer(dtype, _heads(inputs), width, page_size, call.indices.shape[-1]),
        operands.unsupported_key_scale(
            inputs, tuple(each[2] for each in chip.factors.get(dtype, ()))
        ),
        vendor.missing_reason(_operator(inputs)),
    )


@kernel(
    *SELECTING_OPS,
    supports=scores.OPTIONS,
    unsupported_reason=_unsupported_reason,
    is_fallback=_needs_scores,
)
def run(call: IndexerCall) -> AllocatedOutputs | None:
    if call.has_no_work or not _is_plain(call):
        scores.run(call)
        return None
    is_compressed = call.inputs.batch.keys.ratio != 1
    if reason := _vendors_reason(call):
        if is_compressed and compressed.fits(call) and not vendor.stand_in():  # it can be installed
            message = f"npu_ops.lightning_indexer computes every score ({reason})"
            warnings.warn(message, stacklevel=1)
        scores.run(call)
        return None
    assert call.indices is not None
    inputs, queries = call.inputs, call.inputs.batch.queries
    options = batch.keywords(inputs.batch, batch.lengths(inputs.batch), "key")
    options["sparse_count"] = call.indices.shape[-1]
    query_lens = options["actual_seq_lengths_query"]
    indices = compressed.select(call, options) if is_compressed else _select(inputs, options)
    if query_lens is not None:  # the vendor promises nothing for the rows outside every request
        ends = query_lens[-1] if queries.packed else query_lens[:, None]
        outside = torch.arange(queries.inner, dtype=torch.int32, device=call.device) >= ends
        indices.masked_fill_(outside[..., None, None], -1)
    return AllocatedOutputs(indices if call.sorted else operands.by_rising_position(indices))


def _select(inputs: IndexerInputs, options: dict[str, Any]) -> Tensor:
    pair = _by_head(inputs, inputs.query), _by_key(inputs, inputs.key)
    if inputs.query.dtype in HALVES:
        weights = _by_head(inputs, _float_weights(inputs))
        indices: Tensor = vendor.call(_operator(inputs), *pair, weights, **options)[0]
    else:
        modes = _PER_TOKEN_AND_HEAD, _PER_TOKEN_AND_HEAD
        indices = vendor.call(_operator(inputs), *pair, *_factors(inputs), *modes, **options)
    return indices


def _by_head(inputs: IndexerInputs, tensor: Tensor) -> Tensor:
    return batch.laid_out(heads.padded(tensor, _heads(inputs)), inputs.batch.queries)


def _by_key(inputs: IndexerInputs, cache: Tensor) -> Tensor:
    readable = caches.in_place(cache, inputs.batch.keys, _operator(inputs))
    return batch.laid_out(caches.copied(cache) if readable is None else readable, inputs.batch.keys)


def _float_weights(inputs: IndexerInputs) -> Tensor:
    dtypes = vendor.chip().float_weights(inputs.query.dtype)
    if inputs.query_scale is None and inputs.weights.dtype in dtypes:
        return inputs.weights
    return operands.head_product(inputs, dtypes[-1])


def _factors(inputs: IndexerInputs) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weights and the two scales, in the dtypes that go with the key scale's."""
    given = inputs.key_scale
    choices = vendor.chip().factors[inputs.query.dtype]
    dtypes = next(each for each in choices if given is None or given.dtype == each[2])
    weights, query_scale = operands.head_factors(inputs, dtypes[0], dtypes[1])
    key_scale = _by_key(inputs, operands.key_scale(inputs, dtypes[2]))
    return _by_head(inputs, weights), _by_head(inputs, query_scale), key_scale
