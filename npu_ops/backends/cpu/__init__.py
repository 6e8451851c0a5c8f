"""Adapters to the C++ kernels in csrc."""

from npu_ops.backends.cpu import attention as sparse
from npu_ops.backends.cpu import extension, indexer, topk
from npu_ops.backends.cpu import kv_cache as cache
from npu_ops.backends.cpu import metadata as decoder
from npu_ops.backends.cpu import quantisation as quantise
from npu_ops.backends.interface import Backend, Kernel
from npu_ops.ops.attention.calls import WriteCall
from npu_ops.ops.metadata.calls import DECODER_OPS
from npu_ops.ops.quantisation.calls import QUANTISING_OPS

BACKEND = Backend(
    name="cpu",
    device_type="cpu",
    kernels={
        "lightning_indexer": Kernel(indexer.run),
        "lightning_indexer_decode": Kernel(indexer.run),
        "lightning_indexer_scores": Kernel(indexer.run),
        "topk": Kernel(topk.run, topk.refusal),
        **dict.fromkeys(QUANTISING_OPS, Kernel(quantise.quantise, quantise.refusal)),
        "block_dequant": Kernel(quantise.dequantise, quantise.refusal),
        **dict.fromkeys(DECODER_OPS, Kernel(decoder.run)),
        "kv_encode": Kernel(cache.encode),
        "kv_decode": Kernel(cache.decode),
        "kv_attend": Kernel(cache.attend),
        "sparse_attention": Kernel(sparse.attend),
        "positions_to_slots": Kernel(sparse.to_slots),
        "write_cache": Kernel(sparse.write, WriteCall.why_not_with_heads),
        "write_quantised_cache": Kernel(sparse.write, WriteCall.why_not_with_heads),
        "indexer_prolog": Kernel(sparse.prolog),
    },
    unusable=extension.unusable,
    detail=lambda: f"C++ kernels, {extension.isa_name()}",
    checks_values=True,
)
