"""The vendor's operators, emulated on CPU tensors. Importing a module declares its operators."""

from npu_ops.compat.device.operators import (  # noqa: F401
    compressed_indexer,
    compressor,
    epilogs,
    expert_parallel,
    fused_experts,
    gating,
    grouped_matmul,
    grouped_swiglu,
    hyper_connections,
    indexer_prolog,
    latent_cache,
    mla_preprocess,
    mla_prolog,
    norms,
    offload,
    permutation,
    plans,
    products,
    quant_matmul,
    quantisers,
    rotary,
    routing,
    sampling,
    scatter,
    shared_kv,
    sparse,
    stand_in,
    swiglu,
)
from npu_ops.compat.device.operators.declaration import OPERATORS, Operator

__all__ = ["OPERATORS", "Operator"]
