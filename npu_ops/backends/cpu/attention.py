"""Launches the C++ attention kernels."""

from npu_ops.backends.cpu.extension import batch_arguments, fields, launch, rows_arguments
from npu_ops.backends.interface import kernel, upcast_fp8
from npu_ops.formats import keys
from npu_ops.ops.attention.calls import (
    COMPRESSED_OPTIONS,
    SPARSE_OPS,
    SPARSE_OPTIONS,
    AttendCall,
    CompressedCall,
    SparseCall,
)


@kernel(*SPARSE_OPS, supports=SPARSE_OPTIONS)
def sparse_attention(call: SparseCall) -> object:
    operands = fields(call, "query query_rope key key_rope value indices sinks scale")
    operands |= fields(call, "out lse max_logits fast_rounding")
    scales = {"key_scale": upcast_fp8(call.key_scale), "value_scale": upcast_fp8(call.value_scale)}
    return launch("sparse_attention", call, **batch_arguments(call.batch), **operands, **scales)


@kernel("compressed_attention", supports=COMPRESSED_OPTIONS)
def compressed_attention(call: CompressedCall) -> object:
    operands = fields(call, "query sinks scale out lse")
    for name, source in fields(call, "window compressed").items():
        if source is not None:
            operands |= batch_arguments(source.batch, f"{name}_")
            operands |= rows_arguments(name, source.rows) | {f"{name}_indices": source.indices}
    return launch("compressed_attention", call, **operands, has_compressed=bool(call.compressed))


@kernel("kv_attend")
def attend(call: AttendCall) -> object:
    return launch(
        "attend",
        call,
        **fields(call, "query keys values block_table length scale causal out"),
        key_format=keys.of_mode(call.key_mode, call.keys.dtype).name,
        value_format=keys.of_mode(call.value_mode, call.values.dtype).name,
    )
