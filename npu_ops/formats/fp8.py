"""fp8 on devices that only store it. No Ascend chip can index fp8, and A2 and A3 cannot cast it."""

import functools
import math

import torch
from torch import Tensor

_NAN, _SIGN = 0x7F, 0x80
_EXPONENT_BITS = 0x7F800000  # of a float32


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1 and dtype.is_floating_point


def as_indexable(tensor: Tensor) -> Tensor:
    return tensor.view(torch.int8) if is_fp8(tensor.dtype) else tensor


def take(tensor: Tensor, *indices: Tensor) -> Tensor:
    """tensor[indices]. CANN sends indices of unequal shapes to its slow AI CPU."""
    return as_indexable(tensor)[torch.broadcast_tensors(*indices)].view(tensor.dtype)


def to_float(tensor: Tensor) -> Tensor:
    """tensor.float(), for a tensor that may be fp8."""
    return decode(tensor) if is_fp8(tensor.dtype) and _may_lack_casts(tensor) else tensor.float()


def to_bytes(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round float32 values within the format's range to uint8 codes, with one code for NaN."""
    return encode(values, dtype) if _may_lack_casts(values) else cast(values, dtype)


def cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """As `to_bytes`, by the device's own cast."""
    codes = values.to(dtype).view(torch.int8)
    return codes.masked_fill_(values.isnan(), _NAN).view(torch.uint8)


def as_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """scales.to(dtype), for float32 scales. For e8m0 they must be normal powers of two."""
    if dtype != torch.float8_e8m0fnu:
        return scales.to(dtype)
    return (scales.view(torch.int32).float() * 2.0**-23).int().to(torch.uint8).view(dtype)


def _may_lack_casts(tensor: Tensor) -> bool:
    return tensor.device.type == "npu"


@functools.cache  # a copy to a device waits for it
def _values(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(256, device="cpu").to(torch.uint8).view(dtype).float().to(device)


def decode(codes: Tensor) -> Tensor:
    """As a cast to float32, by table."""
    places = codes.view(torch.uint8).int().flatten()
    return _values(codes.dtype, codes.device).index_select(0, places).view(codes.shape)


def encode(values: Tensor, dtype: torch.dtype) -> Tensor:
    """As `to_bytes`, by exact float32 arithmetic: a search would run on the AI CPU."""
    format, sizes = torch.finfo(dtype), values.abs().nan_to_num(0.0)
    steps = round(1 / format.eps)  # from one power of two to the next
    power = (sizes.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp(min=format.tiny)
    doublings = power.view(torch.int32).float() * 2.0**-23 - _biased_exponent(format.tiny)
    codes = doublings * steps + (sizes / power * steps).round()
    codes = codes + _SIGN * (values.view(torch.int32) < 0).float()
    return codes.masked_fill(values.isnan(), _NAN).int().to(torch.uint8)


def _biased_exponent(power_of_two: float) -> int:
    return 127 + math.frexp(power_of_two)[1] - 1
