"""Launches the C++ kernel of DeepSeek-V4's compressor."""

from npu_ops.backends.cpu.extension import fields, launch, rows_arguments
from npu_ops.backends.interface import kernel
from npu_ops.ops.compression.calls import COMPRESS_OPTIONS, CompressCall


@kernel("compress", supports=COMPRESS_OPTIONS)
def compress(call: CompressCall) -> object:
    return launch(
        "compress",
        call,
        **fields(call, "values logits position_bias norm_weight inv_freq state"),
        **fields(call, "eps hadamard power_of_two"),
        **rows_arguments("cache", call.cache),
        query_lens=call.batch.queries.lens,
        packed_queries=call.batch.queries.packed,
        key_lens=call.batch.keys.lens,
        state_table=call.state_pages.table,
        block_table=call.cache_pages.table,
    )
