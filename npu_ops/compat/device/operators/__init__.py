"""The vendor's operators, emulated on CPU tensors. Importing a module declares its operators."""

from npu_ops.compat.device.operators import (  # noqa: F401
    gating,
    grouped_matmul,
    grouped_swiglu,
    latent_cache,
    norms,
    permutation,
    products,
    quant_matmul,
    quantisers,
    rotary,
    routing,
    sampling,
    scatter,
    sparse,
    stand_in,
    swiglu,
)
from npu_ops.compat.device.operators.declaration import OPERATORS, Operator

__all__ = ["OPERATORS", "Operator"]
