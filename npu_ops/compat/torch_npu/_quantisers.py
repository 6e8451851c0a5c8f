"""The stand-in's block and per-row quantisers."""

import torch
from torch import Tensor
from torch.nn.functional import pad

import npu_ops
from npu_ops._core import checks
from npu_ops.backends.reference.quantisation.quantise import by_ascend_rule
from npu_ops.compat.torch_npu import _chip
from npu_ops.formats import quantised as formats
from npu_ops.ops.quantisation.calls import AscendRule, Block

_A2_COLUMNS = 128
_INT4, _INT4_A_WORD = (torch.quint4x2, 16), 8  # 16 is torch's number for it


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
        if not chip.takes_dst_type_max:
            dst_type_max = 0.0  # torch_npu then calls an older kernel without it, and says nothing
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
    """See `npu_ops.npu_dynamic_quant`. This also takes quint4x2, and "perchannel"."""
    checks.as_tensor("input", input)
    smooth = checks.as_optional_tensor("smooth_scales", smooth_scales)
    int4, by_channel = dst_type in _INT4, quant_mode == "perchannel"
    dst_type = torch.int8 if int4 else dst_type
    if (chip := _chip.current) is not None:
        _chip.require_int32("group_index", group_index)
        dtypes = input.dtype, None if smooth is None else smooth.dtype, _stored(dst_type)
        groups = 1 if group_index is None else group_index.numel()
        _chip.enforce(chip.unsupported_dynamic_quant(*dtypes, quant_mode, dst_type_max, groups))
    checks.check_least_rank("input", input, 2, "[..., M, N]")
    if int4 and input.shape[-1] % _INT4_A_WORD:
        checks.refuse("input", "a multiple of 8 channels, for int4", input.shape[-1])
    if by_channel and group_index is not None:
        checks.refuse("group_index", "None, since quant_mode is perchannel", "a tensor")

    x = input.mT if by_channel else input
    codes, scales = npu_ops.npu_dynamic_quant(  # it checks the rest, whichever results are kept
        x,
        smooth_scales=smooth,
        group_index=group_index,
        dst_type=dst_type,
        quant_mode="pertoken" if by_channel else quant_mode,
        dst_type_max=dst_type_max,
        backend=_chip.backend(),
    )
    if int4 and x.numel():
        codes, scales = _to_int4(x, smooth, group_index, scales.shape)
    codes = codes.mT.contiguous() if by_channel else codes
    return _packed(codes) if int4 else codes, scales


@torch.no_grad()
def _to_int4(
    x: Tensor, smooth: Tensor | None, group_ends: Tensor | None, scale_shape: torch.Size
) -> tuple[Tensor, Tensor]:
    """Return a code from -7 to 7 in each int8."""
    rows = x.float().flatten(0, -2)
    if smooth is not None and group_ends is not None:
        row = torch.arange(len(rows), device=x.device)
        smooth = smooth[torch.searchsorted(torch.as_tensor(group_ends), row, right=True)]
    if smooth is not None:
        rows = rows * smooth.float()
    rows = rows.reshape(scale_shape.numel(), -1)
    codes, scales = by_ascend_rule(rows, Block(1, rows.shape[1]), AscendRule(7), torch.int8, False)
    return codes.view(torch.int8).reshape(x.shape), scales.reshape(scale_shape)


def _packed(codes: Tensor) -> Tensor:
    """Eight codes in each int32, the first in its lowest bits."""
    words = codes.reshape(*codes.shape[:-1], codes.shape[-1] // _INT4_A_WORD, _INT4_A_WORD)
    return ((words.long() & 15) << torch.arange(0, 32, 4, device=codes.device)).sum(-1).int()


def _stored(dst_type: torch.dtype | int | None) -> torch.dtype:
    return torch.int8 if dst_type is None else formats.stored_dtype(formats.as_number(dst_type))
