"""The cache writers' quantisation and the indexer's prolog, from their formulas."""

import math

import torch


def quantised(rows, dtype, groups=1, power_of_two=False):
    """Return the codes, and [..., groups] scales."""
    largest = 127 if dtype == torch.int8 else 448
    parts = rows.float().unflatten(-1, (groups, -1))
    scales = parts.abs().amax(-1, keepdim=True).clamp(min=1e-4) / largest
    if power_of_two:
        scales = (2 ** scales.double().log2().ceil()).float()
    codes = (parts / scales).clamp(-largest, largest)
    return (codes.round() if dtype == torch.int8 else codes).to(dtype).flatten(-2), scales[..., 0]


def hadamard_matrix(width):
    signs = [[(-1) ** (i & j).bit_count() for j in range(width)] for i in range(width)]
    return torch.tensor(signs, dtype=torch.float64) / math.sqrt(width)


def rotated(rows, cos, sin, interleaved=False, rope_last=False, hadamard=True):
    """`rows` is [tokens, heads, width]. Each pair of channels is a complex number."""
    rows, pairs = rows.double().clone(), cos.shape[-1]
    first = rows.shape[-1] - 2 * pairs if rope_last else 0
    real = first + torch.arange(pairs) * (2 if interleaved else 1)
    imaginary = real + (1 if interleaved else pairs)
    turn = torch.complex(cos.double(), sin.double())[:, None]
    turned = torch.complex(rows[..., real], rows[..., imaginary]) * turn
    rows[..., real], rows[..., imaginary] = turned.real, turned.imag
    return rows @ hadamard_matrix(rows.shape[-1]) if hadamard else rows


def layer_norm(rows, weight, bias, eps):
    centred = rows.double() - rows.double().mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + eps).sqrt() * weight + bias
