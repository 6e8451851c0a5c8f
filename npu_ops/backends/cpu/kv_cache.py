"""Launches the C++ kernels that find, encode and write a cache's rows."""

from npu_ops.backends.cpu.extension import batch_arguments, fields, launch, rows_arguments
from npu_ops.backends.interface import kernel
from npu_ops.formats import keys
from npu_ops.ops.kv_cache.calls import DecodeCall, EncodeCall, PackedWriteCall, SlotsCall, WriteCall


@kernel("kv_encode")
def encode(call: EncodeCall) -> object:
    format = keys.of_mode(call.mode, call.values.dtype).name
    return launch("encode_rows", call, values=call.values, rows=call.rows, format=format)


@kernel("kv_decode")
def decode(call: DecodeCall) -> object:
    format = keys.of_mode(call.mode, call.out.dtype).name
    return launch("decode_rows", call, values=call.out, rows=call.rows, format=format)


@kernel("positions_to_slots", supports={"query_lens", "layout"})
def to_slots(call: SlotsCall) -> object:
    arguments = batch_arguments(call.batch) | fields(call, "indices out")
    return launch("positions_to_slots", call, **arguments, page_size=call.batch.keys.inner)


@kernel(
    "write_cache",
    "write_quantised_cache",
    supports={"use_ue8m0"},
    unsupported_reason=WriteCall.unsupported_rank,
)
def write(call: WriteCall) -> object:
    rows = call.with_heads()
    cache = rows_arguments("cache", (rows.cache, rows.scale_cache, None))
    return launch("write_cache", call, **cache, **fields(rows, "slots rows power_of_two"))


@kernel("write_packed_cache", supports={"use_ue8m0"})
def write_packed(call: PackedWriteCall) -> object:
    cache = rows_arguments("cache", call.cache)
    return launch("write_cache", call, **cache, **fields(call, "slots rows power_of_two"))
