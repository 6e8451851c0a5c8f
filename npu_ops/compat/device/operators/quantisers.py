"""Static quantisation, and the packing of weights and scales."""

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.compat.device.operators.arguments import (
    FLOAT32,
    FLOATS,
    FP8,
    INT32,
    as_dtype,
    chip_name,
    expect,
    expect_contiguous,
    expect_entries,
    multiple_of,
    not_emulated,
    one_of,
)
from npu_ops.compat.device.operators.arithmetic import saturated
from npu_ops.compat.device.operators.declaration import operator

_STORED = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}


@operator(
    """npu::npu_quantize(Tensor input, Tensor scales, Tensor? zero_points, int dtype, int axis=1,
    bool div_mode=True) -> Tensor""",
    modes="It divides or multiplies by the scales, to int8, uint8, int32 or packed int4.",
    missing="A5's fp8 and hifloat8 results.",
    source="op-plugin's page and binding.",
)
def npu_quantize(
    input: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: int, axis: int, div_mode: bool
) -> Tensor:
    asked = as_dtype("dtype", dtype)
    stored = _STORED.get(asked, asked)
    if stored in FP8 and chip_name() == "A5":
        not_emulated(f"dtype={stored}")
    one_of("input", input.dtype, FLOATS)
    factors: tuple[torch.dtype, ...] = FLOATS
    offsets: tuple[torch.dtype, ...] = (torch.int8, torch.uint8, torch.int32, *FLOATS)
    if div_mode:
        one_of("dtype", stored, _STORED.values())
        checks.check_between("axis", axis, -input.ndim, input.ndim - (scales.numel() > 1))
    else:
        one_of("dtype", stored, (torch.int8, torch.quint4x2, torch.int32))
        checks.check_between("axis", axis, -min(2, input.ndim))
        axis = min(axis, -1)
        factors = tuple(dict.fromkeys((input.dtype, torch.float32)))
        offsets = (scales.dtype,)

    factor = _along("scales", scales, input, axis, factors)
    y = input.float() / factor if div_mode else input.float() * factor
    if zero_points is not None:
        y = y + _along("zero_points", zero_points, input, axis, offsets)
    if div_mode or stored == torch.int8:
        return saturated(y, stored).contiguous()
    return _packed("input", saturated(y).clamp(-8, 7))


def _along(
    name: str, x: Tensor, like: Tensor, axis: int, dtypes: tuple[torch.dtype, ...]
) -> Tensor:
    one_of(name, x.dtype, dtypes)
    if x.numel() == 1:
        return x.float().view(())
    shape = [1] * like.ndim
    shape[axis] = like.shape[axis]
    return expect(name, x, (shape[axis],) if x.ndim == 1 else shape, dtypes).float().view(shape)


def _packed(name: str, codes: Tensor) -> Tensor:
    """Eight codes in an int32, the first in its lowest bits."""
    multiple_of(f"{name}'s last size", codes.shape[-1], 8)
    nibbles: Tensor = codes.long().unflatten(-1, (-1, 8)) & 15
    return (nibbles << torch.arange(0, 32, 4, device=codes.device)).sum(-1).int().contiguous()


@operator(
    "npu::npu_convert_weight_to_int4pack(Tensor weight, int inner_k_tiles=0) -> Tensor",
    modes="It packs eight int4 values into each int32, the first in its lowest bits.",
    missing="A5's fp4 weights.",
    source="op-plugin's page and binding.",
)
def npu_convert_weight_to_int4pack(weight: Tensor, inner_k_tiles: int) -> Tensor:
    on_a5 = chip_name() == "A5"
    if on_a5 and weight.dtype == torch.float32:
        not_emulated("weight of fp4")
    expect("weight", weight, ("E", "K", "N") if on_a5 and weight.ndim == 3 else ("K", "N"), INT32)
    expect_contiguous(weight=weight)
    expect_entries("weight", weight, -8, 7)
    return _packed("weight", weight)


@operator(
    "npu::npu_trans_quant_param(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor",
    modes="It packs a truncated scale and an offset into the int64 that int8 products take.",
    source="op-plugin's page.",
)
def npu_trans_quant_param(scale: Tensor, offset: Tensor | None) -> Tensor:
    one_of("scale", scale.dtype, FLOAT32)
    checks.check_size("scale", scale.ndim, 1, 2, "dimensions")
    bits = (scale.view(torch.int32).long() & 0xFFFFE000) | (1 << 46)
    if offset is None:
        return bits
    expect("offset", offset, (1, "N")[2 - scale.ndim :], FLOAT32)
    if scale.shape[-1] != 1:
        one_of("offset's length", offset.shape[-1], (1, scale.shape[-1]))
    return bits | ((offset.round().clamp(-256, 255).long() & 0x1FF) << 37)
