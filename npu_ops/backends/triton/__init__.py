"""Our GPU kernels. Each op's module holds its kernels and their adapter, and imports Triton."""

from npu_ops.backends.calls.quantise import QUANTISING_OPS
from npu_ops.backends.interface import Backend
from npu_ops.backends.triton import runtime
from npu_ops.backends.triton.runtime import kernel

_INDEXER = kernel("indexer", "run", "refusal")

BACKEND = Backend(
    name="triton",
    device_type="cuda",
    kernels={
        "lightning_indexer": _INDEXER,
        "lightning_indexer_decode": _INDEXER,
        "lightning_indexer_scores": _INDEXER,
        "topk": kernel("topk", "run", "refusal"),
        **dict.fromkeys(QUANTISING_OPS, kernel("quantise", "run", "refusal")),
        "block_dequant": kernel("dequantise", "run"),
        "sparse_attention": kernel("attention", "run", "refusal"),
        "positions_to_slots": kernel("writers", "to_slots"),
        "write_cache": kernel("writers", "write", "refusal"),
        "write_quantised_cache": kernel("writers", "write", "refusal"),
        "indexer_prolog": kernel("prolog", "run", "refusal"),
    },
    unusable=runtime.unusable,
    detail=runtime.detail,
    simulator=runtime.simulator,
)
