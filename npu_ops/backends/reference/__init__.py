"""Plain PyTorch on any device: each op's definition, and the last fallback."""

from npu_ops.backends.interface import Backend, Kernel
from npu_ops.backends.reference.attention import kv_attend as attend
from npu_ops.backends.reference.attention import sparse
from npu_ops.backends.reference.indexer import lightning_indexer as indexer
from npu_ops.backends.reference.indexer import topk
from npu_ops.backends.reference.kv_cache import codec as codecs
from npu_ops.backends.reference.kv_cache import write as writers
from npu_ops.backends.reference.metadata import decoder_info as decoder
from npu_ops.backends.reference.quantisation import quantise
from npu_ops.ops.metadata.calls import DECODER_OPS
from npu_ops.ops.quantisation.calls import QUANTISING_OPS

BACKEND = Backend(
    name="reference",
    device_type=None,
    kernels={
        "lightning_indexer": Kernel(indexer.run),
        "lightning_indexer_decode": Kernel(indexer.run),
        "lightning_indexer_scores": Kernel(indexer.run),
        "topk": Kernel(topk.run),
        **dict.fromkeys(QUANTISING_OPS, Kernel(quantise.quantise)),
        "block_dequant": Kernel(quantise.dequantise),
        **dict.fromkeys(DECODER_OPS, Kernel(decoder.run)),
        "kv_encode": Kernel(codecs.encode),
        "kv_decode": Kernel(codecs.decode),
        "kv_attend": Kernel(attend.run),
        "sparse_attention": Kernel(sparse.attend),
        "positions_to_slots": Kernel(sparse.to_slots),
        "write_cache": Kernel(writers.write),
        "write_quantised_cache": Kernel(writers.write),
        "indexer_prolog": Kernel(writers.prolog),
    },
    unusable=lambda: None,
    detail=lambda: "plain PyTorch",
)
