"""The stand-in's block and per-row quantisers."""

import torch
from torch import Tensor
from torch.nn.functional import pad

import npu_ops
from npu_ops._core import checks
from npu_ops.compat.torch_npu import _chip
from npu_ops.formats import quantised as formats

_A2_COLUMNS = 128


def npu_dynamic_block_quant(
    x: Tensor,
    *,
    min_scale: float = 0.0,
    round_mode: str = "rint",
    dst_type: torch.dtype | int = 1,
    row_block_size: int = 1,
    col_block_size: int = 128,
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """See `npu_ops.npu_dynamic_block_quant`."""
    chip = _chip.current
    if chip is not None:
        dtypes = checks.as_tensor("x", x).dtype, _stored(dst_type)
        _chip.enforce(
            chip.unsupported_block_quant(*dtypes, row_block_size, col_block_size, dst_type_max)
        )
        _chip.require("round_mode", round_mode, (formats.FORMATS[dtypes[1]].round_mode,))
    results = npu_ops.npu_dynamic_block_quant(  # it checks the rest, whichever results are kept
        x,
        min_scale=min_scale,
        round_mode=round_mode,
        dst_type=dst_type,
        row_block_size=row_block_size,
        col_block_size=col_block_size,
        dst_type_max=dst_type_max,
        backend=_chip.backend(),
    )
    if chip is not None and chip.multiplies_by_reciprocal and x.numel():
        return _by_reciprocal(x.detach(), min_scale)
    return results


def _by_reciprocal(x: Tensor, min_scale: float) -> tuple[Tensor, Tensor]:
    width = x.shape[-1]
    blocks = pad(x.float(), (0, -width % _A2_COLUMNS)).unflatten(-1, (-1, _A2_COLUMNS))
    amax = blocks.abs().amax(-1)
    factor, scale = amax.reciprocal() * 127, amax * (1 / 127)
    if min_scale:
        factor, scale = factor.clamp(min=min_scale), scale.clamp(max=1 / min_scale)
    y = (blocks * factor[..., None]).nan_to_num(0.0).round().clamp(-127, 127).to(torch.int8)
    return y.flatten(-2)[..., :width].contiguous(), scale.contiguous()


def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: torch.dtype | int | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """See `npu_ops.npu_dynamic_quant`."""
    if (chip := _chip.current) is not None:
        dtype = checks.as_tensor("input", input).dtype
        smooth = checks.as_optional_tensor("smooth_scales", smooth_scales)
        dtypes = dtype, None if smooth is None else smooth.dtype, _stored(dst_type)
        _chip.enforce(chip.unsupported_dynamic_quant(*dtypes, quant_mode, dst_type_max))
        _chip.require_int32("group_index", group_index)
    return npu_ops.npu_dynamic_quant(
        input,
        smooth_scales=smooth_scales,
        group_index=group_index,
        dst_type=dst_type,
        quant_mode=quant_mode,
        dst_type_max=dst_type_max,
        backend=_chip.backend(),
    )


def _stored(dst_type: torch.dtype | int | None) -> torch.dtype:
    return torch.int8 if dst_type is None else formats.stored_dtype(formats.as_number(dst_type))
