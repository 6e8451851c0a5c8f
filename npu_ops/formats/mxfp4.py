"""MXFP4: 4-bit e2m1 floats, two in a byte, with a power-of-two scale for each 32 of them."""

import functools

import torch
from torch import Tensor

from npu_ops.formats import fp8

GROUP = 32
LARGEST = 6.0
_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, LARGEST)  # by code; 8 more gives the negative


@functools.cache  # a copy to a device waits for it
def _pairs(device: torch.device) -> Tensor:
    """Return each byte's two values. The even channel is in the low four bits."""
    values = [*_SIZES, *(-size for size in _SIZES)]
    pairs = [[low, high] for high in values for low in values]
    return torch.tensor(pairs, dtype=torch.float32, device="cpu").to(device)


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """uint8 [..., D / 2] and its scales [..., D / 32] -> float32 [..., D]."""
    values = _pairs(codes.device).index_select(0, codes.int().flatten())
    return (values.view(*scales.shape, GROUP) * fp8.to_float(scales)[..., None]).flatten(-2)


def encode(values: Tensor) -> Tensor:
    """Round float32 [..., D] to the nearest, with ties to even. NaN, which has no code, gives 0."""
    values = values.nan_to_num(0.0)
    sizes = values.abs().clamp(max=LARGEST)
    # The step between neighbours is 0.5 below 2, then 1 below 4, and then 2.
    codes = torch.where(sizes < 2, sizes * 2, torch.where(sizes < 4, sizes, sizes / 2)).round()
    codes += 2 * (sizes >= 2).float() + 2 * (sizes >= 4).float()
    codes += 8 * (values.view(torch.int32) < 0).float()
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).int().to(torch.uint8)
