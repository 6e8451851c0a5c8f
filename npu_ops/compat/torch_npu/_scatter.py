"""The stand-in's scatter into a cache."""

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.backends.reference.kv_cache.write import put
from npu_ops.compat.torch_npu import _chip


@torch.no_grad()
def npu_scatter_nd_update_(input: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """Set input[index] = update for each index in `indices` [..., a], and return `input`.

    An index that holds -1 is skipped. Which of two equal indices wins is not defined.
    """
    device = checks.as_tensor("input", input).device
    checks.check_least_rank("indices", checks.as_tensor("indices", indices), 2, "[..., a]")
    checks.check_kind("indices", indices, checks.INDEX_DTYPES, device)
    axes = indices.shape[-1]
    checks.check_size("indices", axes, 1, input.ndim, "numbers in an index")
    shape = (*indices.shape[:-1], *input.shape[axes:])
    checks.check_tensor(
        "updates", checks.as_tensor("updates", updates), shape, (input.dtype,), device
    )
    if _chip.current is not None:
        _chip.require("input", input.dtype, _chip.current.scattered)
    if _chip.has_values(indices):
        outside = (indices < -1) | (indices >= torch.tensor(input.shape[:axes], device=device))
        expected = f"-1, or an index into shape {list(input.shape[:axes])}"
        checks.check_entries("indices", indices, outside, expected)
    put(input, indices.flatten(0, -2).long(), updates.flatten(0, indices.ndim - 2))
    return input
