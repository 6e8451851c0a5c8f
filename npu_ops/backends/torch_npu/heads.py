"""Adds heads of zeros, up to a number that the chip takes."""

import torch
from torch import Tensor

from npu_ops.backends.ascend.chips import Heads
from npu_ops.formats import fp8

_MOST = 128


def fitted(count: int, choices: Heads) -> int:
    """Return the least choice that holds them, or else `count`."""
    return next((each for each in range(count, _MOST + 1) if each in choices), count)


def padded(tensor: Tensor, count: int, axis: int = 2) -> Tensor:
    if tensor.shape[axis] == count:
        return tensor
    padding = [0] * (2 * (tensor.ndim - axis) - 1) + [count - tensor.shape[axis]]
    return torch.nn.functional.pad(fp8.as_indexable(tensor), padding).view(tensor.dtype)
