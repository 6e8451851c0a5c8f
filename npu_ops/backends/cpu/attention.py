from npu_ops.backends.cpu.extension import Launched, launch
from npu_ops.backends.interface import readable
from npu_ops.ops.attention.calls import PrologCall, SlotsCall, SparseCall, WriteCall


def attend(call: SparseCall) -> Launched:
    batch, queries, keys = call.batch, call.batch.queries, call.batch.keys
    operands = call.query, call.query_rope, call.key, call.key_rope, call.value
    scales = readable(call.key_scale), readable(call.value_scale)
    integers = queries.lens, keys.lens, keys.table
    tensors = *operands, *scales, call.indices, call.sinks, *integers, call.out, call.lse
    options = batch.requests, queries.packed, keys.packed, batch.causal, call.scale
    return launch("sparse_attention", call, tensors, options)


def to_slots(call: SlotsCall) -> Launched:
    queries, keys = call.batch.queries, call.batch.keys
    tensors = call.indices, queries.lens, keys.table, call.out
    return launch("positions_to_slots", call, tensors, (queries.packed, keys.inner))


def write(call: WriteCall) -> Launched:
    cache, slots, rows, scales, power_of_two = call.with_heads()
    return launch("write_cache", call, (cache, scales, slots, rows), (power_of_two,))


def prolog(call: PrologCall) -> Launched:
    return launch("prolog", call, call[:13], call[13:])
