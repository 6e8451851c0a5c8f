"""The steps that several fused operators share. They work in float32, as the chips do."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import npu_ops
from npu_ops.compat.torch_npu import _chip

_EXACT_TERMS = 1024  # float32 holds any sum of this many int8 products exactly


def unwritten(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Memory that the vendor leaves as it was. NaN shows up any code that relies on it."""
    return like.new_full(shape, math.nan if dtype.is_floating_point else -1, dtype=dtype)


def only_rows(written: Tensor, rows: Tensor) -> Tensor:
    mask = written.view(-1, *[1] * (rows.ndim - 1))
    return rows.where(mask, unwritten(rows, (), rows.dtype))


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Return the result and the reciprocal root, over gamma's axes."""
    x = x.float()
    rstd = (x.square().mean(tuple(range(-gamma.ndim, 0)), keepdim=True) + epsilon).rsqrt()
    return x * rstd * gamma.float(), rstd


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each channel of the first half with its fellow in the second."""
    first, second = x.float().chunk(2, -1)
    return x.float() * cos.float() + torch.cat([-second, first], -1) * sin.float()


def interleaved_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate neighbouring channels, and leave the even ones before the odd ones."""
    return rope(torch.cat([x[..., 0::2], x[..., 1::2]], -1), cos, sin)


def paired_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate neighbouring channels, and leave them where they are."""
    x = x.float()
    return x * cos + torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2) * sin


def glu(
    gate: Tensor, linear: Tensor, limit: float = 0.0, alpha: float = 1.0, bias: float = 0.0
) -> Tensor:
    """SwiGLU. A positive `limit` bounds the gate from above and the linear half on both sides."""
    gate, linear = gate.float(), linear.float()
    if limit > 0:
        gate, linear = gate.clamp(max=limit), linear.clamp(-limit, limit)
    if alpha == 1 and bias == 0:
        return torch.nn.functional.silu(gate) * linear
    return gate * (alpha * gate).sigmoid() * (linear + bias)


def swiglu(x: Tensor, limit: float = 0.0) -> Tensor:
    gate, linear = x.chunk(2, -1)
    return glu(gate, linear, limit)


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b: exactly and in int32 for int8, and otherwise in float32."""
    if a.dtype != torch.int8:
        return a.float() @ b.float()
    # Integer matmul has no fast CPU kernel.
    parts = zip(a.split(_EXACT_TERMS, -1), b.split(_EXACT_TERMS, -2), strict=True)
    first: Tensor
    first, *rest = ((left.float() @ right.float()).int() for left, right in parts)
    for part in rest:
        first += part
    return first


def head_product(x: Tensor, weight: Tensor) -> Tensor:
    """[T, N, K] times [N, K, V] gives [T, N, V]."""
    return product(x.transpose(0, 1), weight).transpose(0, 1).contiguous()


def saturated(x: Tensor, dtype: torch.dtype = torch.int8) -> Tensor:
    limits = torch.iinfo(dtype)
    x = x.double() if dtype == torch.int32 else x  # float32 lacks int32's maximum
    return x.nan_to_num(0.0).round().clamp(limits.min, limits.max).to(dtype)


def quantised_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return int8 codes, and for each row a scale of its peak over 127."""
    return npu_ops.npu_dynamic_quant(x, backend=_chip.backend())


def as_scale(scale: Tensor) -> Tensor:
    """An int64 scale holds the bits of a float32 in its low half."""
    return scale.int().view(torch.float32) if scale.dtype == torch.int64 else scale.float()


def dequantised(
    sums: Tensor, scale: Tensor, row_scale: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    """An int32 bias is added before the scales, and a floating-point one after them."""
    if bias is not None and bias.dtype == torch.int32:
        sums, bias = sums + bias, None
    y = sums.float() * as_scale(scale)
    if row_scale is not None:
        y = y * row_scale[..., None]
    return y if bias is None else y + bias.float()


def clipped_rows(x: Tensor, share: Tensor, floor: float = 0.0) -> tuple[Tensor, Tensor]:
    """As `quantised_rows`, but code 127 stands for `share` of the row's peak."""
    scale = x.abs().amax(-1).clamp(min=floor) * share / 127
    return saturated((x / scale[..., None]).clamp(-127, 127)), scale
