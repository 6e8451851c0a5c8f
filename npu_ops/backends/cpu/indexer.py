from npu_ops.backends.cpu.extension import Launched, launch
from npu_ops.backends.interface import readable
from npu_ops.ops.indexer.calls import IndexerCall


def run(call: IndexerCall) -> Launched:
    batch, query, key, weights, query_scale, key_scale, ascend_rounding = call.inputs
    queries, keys = batch.queries, batch.keys
    factors = readable(weights), readable(query_scale), readable(key_scale)
    integers = queries.lens, keys.lens, keys.table, batch.key_ranges
    columns = keys.capacity if call.indices is None else call.indices.shape[-1]
    flags = queries.packed, keys.packed, batch.causal, ascend_rounding, call.sorted
    tensors = (query, key, *factors, *integers, call.indices, call.scores)
    return launch("indexer", call, tensors, (batch.requests, *flags, columns))
