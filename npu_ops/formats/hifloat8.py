"""HiFloat8: a sign, a prefix that gives the exponent's width, the exponent, then the mantissa."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

_NAN, _INFINITY = 0x80, 0x6F
# Each prefix, with the number of exponent bits after it.
_PREFIXES = {"11": 4, "10": 3, "01": 2, "001": 1, "0001": 0}


def _size(code: int) -> float:
    if code == _INFINITY:
        return math.inf
    bits = f"{code:07b}"
    for prefix, width in _PREFIXES.items():
        if bits.startswith(prefix):
            exponent, mantissa = bits[len(prefix) :][:width], bits[len(prefix) + width :]
            # The exponent is a sign and a size whose leading 1 is not stored.
            power = (-1) ** int(exponent[0]) * int("1" + exponent[1:], 2) if width else 0
            return math.ldexp(int("1" + mantissa, 2), power - len(mantissa))
    return math.ldexp(1, code - 23) if code else 0.0


_SIZES = [_size(code) for code in range(128)]
_VALUES = [*_SIZES, math.nan, *(-size for size in _SIZES[1:])]
_RISING_CODES = sorted(range(128), key=_SIZES.__getitem__)[:-1]  # without infinity


class Tables(NamedTuple):
    values: Tensor  # of each code
    midpoints: Tensor  # between neighbouring sizes
    rising: Tensor  # the codes of the finite sizes


@functools.cache  # a copy to a device waits for it
def tables(device: torch.device) -> Tables:
    values = torch.tensor(_VALUES, dtype=torch.float32, device="cpu")
    rising = torch.tensor(_RISING_CODES, dtype=torch.uint8, device="cpu")
    sizes = values[rising.long()]
    return Tables(*(each.to(device) for each in (values, (sizes[:-1] + sizes[1:]) / 2, rising)))


def decode(codes: Tensor) -> Tensor:
    return tables(codes.device).values[codes.long()]


def encode(values: Tensor) -> Tensor:
    """Round to nearest, ties away from zero, saturating. There is no negative zero."""
    _, midpoints, rising = tables(values.device)
    codes = rising[torch.bucketize(values.abs().contiguous(), midpoints, right=True)]
    signed = torch.where((values < 0) & (codes != 0), codes + 0x80, codes)
    return torch.where(values.isnan(), _NAN, signed)  # CANN has no masked_fill for uint8
