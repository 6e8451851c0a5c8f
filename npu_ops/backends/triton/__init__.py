"""Our GPU kernels. Each op's module holds its kernels and their adapter, and imports Triton."""

from npu_ops.backends.interface import Backend
from npu_ops.backends.triton import runtime
from npu_ops.backends.triton.runtime import kernel
from npu_ops.ops.quantisation.calls import QUANTISING_OPS

_INDEXER = kernel("indexer.scoring", "run", "refusal")

BACKEND = Backend(
    name="triton",
    device_type="cuda",
    kernels={
        "lightning_indexer": _INDEXER,
        "lightning_indexer_decode": _INDEXER,
        "lightning_indexer_scores": _INDEXER,
        "topk": kernel("indexer.topk", "run", "refusal"),
        **dict.fromkeys(QUANTISING_OPS, kernel("quantisation.quantise", "run", "refusal")),
        "block_dequant": kernel("quantisation.dequantise", "run"),
        "sparse_attention": kernel("attention.sparse", "run", "refusal"),
        "positions_to_slots": kernel("kv_cache", "to_slots"),
        "write_cache": kernel("kv_cache", "write", "refusal"),
        "write_quantised_cache": kernel("kv_cache", "write", "refusal"),
        "indexer_prolog": kernel("indexer.prolog", "run", "refusal"),
    },
    unusable=runtime.unusable,
    detail=runtime.detail,
    simulator=runtime.simulator,
)
