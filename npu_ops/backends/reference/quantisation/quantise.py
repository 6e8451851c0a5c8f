"""Ascend's and FastDeploy's rules for scales and rounding, and their inverse."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from npu_ops.backends.interface import kernel
from npu_ops.formats import fp8, hifloat8
from npu_ops.formats.quantised import HIFLOAT8
from npu_ops.ops.quantisation import calls
from npu_ops.ops.quantisation.calls import (
    AscendRule,
    Block,
    DequantiseCall,
    FastDeployRule,
    QuantiseCall,
)


def block_max(sizes: Tensor, block: Block) -> Tensor:
    """[..., M, N] -> [..., block rows, block columns]. Ragged edges count as padded with zeros."""
    rows, columns = sizes.shape[-2:]
    padded = pad(sizes, (0, -columns % block.columns, 0, -rows % block.rows))
    blocks: Tensor = padded.unflatten(-1, (-1, block.columns)).unflatten(-3, (-1, block.rows))
    return blocks.amax((-3, -1))


def spread(per_block: Tensor, block: Block, like: Tensor) -> Tensor:
    """The inverse in shape: each block's value at each of its elements."""
    row, column = (torch.arange(size, device=like.device) for size in like.shape[-2:])
    return per_block[..., row // block.rows, :][..., column // block.columns]


def _divided(values: Tensor, divisor: float) -> Tensor:
    """A true division. Given a Python number, a GPU would multiply by its reciprocal."""
    return values / values.new_full((), divisor)


def up_to_power_of_two(sizes: Tensor) -> Tensor:
    return ((sizes.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)


def to_bytes(values: Tensor, largest: float, dtype: torch.dtype) -> Tensor:
    """Saturate and round to the format, with one code for NaN."""
    values = values.clamp(-largest, largest)
    if dtype == HIFLOAT8:
        return hifloat8.encode(values)
    if dtype == torch.int8:
        return values.nan_to_num(0.0).round().to(dtype).view(torch.uint8)
    return fp8.to_bytes(values, dtype)


def by_ascend_rule(
    x: Tensor, block: Block, rule: AscendRule, dtype: torch.dtype, per_tensor: bool
) -> tuple[Tensor, Tensor]:
    amax = block_max(x.abs().nan_to_num(0.0, 0.0), block)
    if per_tensor:
        amax = amax.amax().view(1, 1, 1, 1)
    scale = _divided(amax.clamp(min=rule.min_amax), rule.largest_code)
    scale = (up_to_power_of_two(scale) if rule.power_of_two else scale).clamp(max=rule.ceiling)
    divisor = scale.masked_fill(scale == 0, 1.0)
    quotient = x / (divisor if per_tensor else spread(divisor, block, x))
    return to_bytes(quotient, rule.largest_code, dtype), scale


def by_fastdeploy_rule(x: Tensor, block: Block, rule: FastDeployRule) -> tuple[Tensor, Tensor]:
    amax = block_max(x.abs(), block)
    # Huge blocks are shrunk first, so that no product overflows. NaN spreads to its whole block.
    shrink = torch.ones_like(amax).masked_fill(amax > 2.0**100, 2.0**-32)
    shrink = shrink.masked_fill(~amax.isfinite(), torch.nan)
    x = x * spread(shrink, block, x)

    span = (amax * shrink).clamp(min=1e-10) * (7 if rule.fine_grained else 1)
    scale = _divided(span, 448)
    if rule.power_of_two:
        scale = up_to_power_of_two(scale.nan_to_num(1.0).clamp(min=1e-10))
        quotient = x / spread(scale, block, x)
    else:
        quotient = x * 448 / spread(span, block, x)
    scale = (scale / shrink).masked_fill(shrink.isnan(), torch.nan)
    return to_bytes(quotient, 448, torch.float8_e4m3fn), scale


@kernel(*calls.QUANTISING_OPS, supports=calls.VENDOR_OPTIONS | {"fine_grained_range", "use_ue8m0"})
def quantise(call: QuantiseCall) -> None:
    call.scales.zero_()
    if call.x.numel() == 0:
        return
    x = call.x.float()
    if call.smooth is not None:
        groups = call.groups()
        x = x * call.smooth.float()[0 if groups is None else groups]
    if isinstance(call.rule, AscendRule):
        codes, scales = by_ascend_rule(x, call.block, call.rule, call.codes.dtype, call.per_tensor)
    else:
        codes, scales = by_fastdeploy_rule(x, call.block, call.rule)
    if call.live_rows is not None:
        unused = (torch.arange(x.shape[2], device=call.device) >= call.live_rows[:, None])[
            ..., None
        ]
        codes = codes.view(torch.int8).masked_fill(unused, 0).view(torch.uint8)  # CANN has no uint8
        scales = scales.masked_fill(unused, 0.0)
    call.codes.view(torch.uint8).copy_(codes)
    call.scales[:, :, : scales.shape[2]] = scales


@kernel("block_dequant", supports={"row_block_size", "col_block_size", "dtype"})
def dequantise(call: DequantiseCall) -> None:
    if call.codes.numel() == 0:
        return
    decode = hifloat8.decode if call.codes.dtype == HIFLOAT8 else fp8.to_float
    values = decode(call.codes)
    call.out.copy_(values * spread(fp8.to_float(call.scales), call.block, values))
