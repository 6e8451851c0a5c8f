"""What the two Ascend back ends share: their indexers take the same operands."""

import torch
from torch import Tensor

from npu_ops._core.constraints import listed
from npu_ops.formats import fp8
from npu_ops.ops.indexer.calls import IndexerInputs

_AFTER_ALL = (1 << 29) - 1  # what -1 keeps of its bits, which is past every position


def unsupported_key_scale(inputs: IndexerInputs, dtypes: tuple[torch.dtype, ...]) -> str | None:
    """Converting them would copy the cache's scales on every call, and might lose their range."""
    if inputs.key_scale is None or inputs.key_scale.dtype in dtypes:
        return None
    if not dtypes:
        return "it takes no key_scale with unquantised keys"
    return f"key_scale: expected {listed(dtypes)}, got {listed([inputs.key_scale.dtype])}"


def key_scale(inputs: IndexerInputs, dtype: torch.dtype) -> Tensor:
    if inputs.key_scale is not None:
        return inputs.key_scale
    return inputs.key.new_ones(inputs.key.shape[:-1], dtype=dtype)


def head_factors(
    inputs: IndexerInputs, weights_dtype: torch.dtype, scale_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return weights and query scales in these dtypes, which select the same keys."""
    weights, scale = inputs.weights, inputs.query_scale
    in_range = inputs.ascend_rounding or scale_dtype != torch.float16
    if (
        in_range
        and scale is not None
        and (weights.dtype, scale.dtype) == (weights_dtype, scale_dtype)
    ):
        return weights, scale
    return torch.ones_like(weights, dtype=weights_dtype), head_product(inputs, scale_dtype)


def head_product(inputs: IndexerInputs, dtype: torch.dtype) -> Tensor:
    product = fp8.to_float(inputs.weights)
    if inputs.query_scale is not None:
        product = product * fp8.to_float(inputs.query_scale)
    if dtype == torch.float16 and not inputs.ascend_rounding:
        # A positive factor on a whole row keeps its order, and this one keeps it in fp16's range.
        largest = product.abs().amax(-1, keepdim=True)
        product = product / largest.clamp(min=torch.finfo(torch.float32).tiny)
    return product.to(dtype)


def by_rising_position(indices: Tensor) -> Tensor:
    return indices.gather(-1, rising_order(indices))


def rising_order(indices: Tensor) -> Tensor:
    """The order that sorts int32 positions, with -1 last.

    A2 and A3 sort integers on the AI CPU. With bit 29 set, these bits are normal floats that rise.
    """
    return ((indices & _AFTER_ALL) + (1 << 29)).view(torch.float32).argsort(dim=-1)
