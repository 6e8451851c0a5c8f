from torch import Tensor

from npu_ops.backends.calls import IndexerCall
from npu_ops.backends.cpu.extension import Launched, launch


def _readable(factors: Tensor | None) -> Tensor | None:
    """The kernels read floats of 16 bits or more in place."""
    return factors.float() if factors is not None and factors.itemsize == 1 else factors


def run(call: IndexerCall) -> Launched:
    batch, query, key, weights, query_scale, key_scale, ascend_rounding = call.inputs
    queries, keys = batch.queries, batch.keys
    factors = _readable(weights), _readable(query_scale), _readable(key_scale)
    integers = queries.lens, keys.lens, keys.table, batch.key_ranges
    columns = keys.capacity if call.indices is None else call.indices.shape[-1]
    flags = queries.packed, keys.packed, batch.causal, ascend_rounding, call.sorted
    tensors = (query, key, *factors, *integers, call.indices, call.scores)
    return launch("indexer", call, tensors, (batch.requests, *flags, columns))
