"""Calls the vendor's block and per-row quantisers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from npu_ops._core.constraints import first_reason
from npu_ops.backends.interface import AllocatedOutputs, kernel
from npu_ops.backends.torch_npu import vendor
from npu_ops.formats.quantised import FORMATS
from npu_ops.ops.quantisation.calls import BLOCK_OPTIONS, VENDOR_OPTIONS, AscendRule, QuantiseCall

_BY_BLOCK, _BY_ROW = "npu_dynamic_block_quant", "npu_dynamic_quant"
_LEAST_PEAK, _NAN_CODE = 1e-10, 0x7F  # of the per-token quantisers


def _unsupported_blocks(call: QuantiseCall) -> str | None:
    if call.x.numel() == 0:
        return None
    dtypes, block = (call.x.dtype, call.codes.dtype), _block(call)
    limit = vendor.chip().unsupported_block_quant(*dtypes, *block, _dst_type_max(call))
    return first_reason(limit, vendor.missing_reason(_BY_BLOCK, _variant(call)))


@kernel(
    "npu_dynamic_block_quant",
    "fa_block_quant_preprocess",
    supports=BLOCK_OPTIONS | {"round_mode", "dst_type_max"},
    unsupported_reason=_unsupported_blocks,
)
def by_block(call: QuantiseCall) -> AllocatedOutputs | None:
    if call.x.numel() == 0:
        return None  # there are no scales either
    assert isinstance(call.rule, AscendRule)
    return AllocatedOutputs(*_quantised_blocks(call, call.rule.min_scale))


@kernel(
    "per_token_quant",
    "per_token_quant_padding",
    "masked_per_token_quant",
    supports={"block_size"},
    unsupported_reason=_unsupported_blocks,
)
def by_token(call: QuantiseCall) -> None:
    """The vendor has no floor and no rule for NaN, so such blocks are overwritten afterwards."""
    if call.x.numel() == 0:
        call.scales.zero_()
        return
    (_, _, rows, width), size = call.x.shape, call.block.columns
    codes, scales = _quantised_blocks(call, 0.0)
    sizes = pad(call.x.abs(), (0, -width % size)) if width % size else call.x.abs()
    peak = sizes.unflatten(-1, (-1, size)).amax(-1).float()
    finite, largest = peak < torch.inf, FORMATS[call.codes.dtype].largest
    scales = (
        scales.view(peak.shape).clamp(min=_LEAST_PEAK / largest).masked_fill(~finite, torch.nan)
    )
    kept, fill = finite & (peak >= _LEAST_PEAK), ~finite
    if call.live_rows is not None:
        live = (torch.arange(rows, device=call.device) < call.live_rows[:, None])[..., None]
        scales, kept, fill = scales.masked_fill(~live, 0.0), kept & live, fill & live

    codes = codes.view(torch.int8).view(call.x.shape)
    blocks = (pad(codes, (0, -width % size)) if width % size else codes).unflatten(-1, (-1, size))
    blocks = torch.where(kept[..., None], blocks, fill.to(torch.int8)[..., None] * _NAN_CODE)
    call.codes.view(torch.int8).copy_(blocks.flatten(-2)[..., :width])
    if call.scales.shape[2] > rows:
        call.scales.zero_()
    call.scales[:, :, :rows] = scales


def _quantised_blocks(call: QuantiseCall, min_scale: float) -> tuple[Tensor, Tensor]:
    rows, columns = _block(call)
    # Blocks of one row never span matrices, and 2-D input is what every chip documents.
    x = call.x.flatten(0, 2) if rows == 1 else call.x.flatten(0, 1)
    codes, scales = vendor.call(
        _BY_BLOCK,
        x,
        variant=_variant(call),
        min_scale=min_scale,
        round_mode=FORMATS[call.codes.dtype].round_mode,
        row_block_size=rows,
        col_block_size=columns,
        **_format(call),
    )
    return codes, scales


def _unsupported_rows(call: QuantiseCall) -> str | None:
    if call.x.numel() == 0:
        return None
    groups = 1 if call.group_ends is None else len(call.group_ends)
    if groups > call.x.shape[:-1].numel():
        return "it takes no more groups than rows"
    dtypes = call.x.dtype, None if call.smooth is None else call.smooth.dtype, call.codes.dtype
    limit = vendor.chip().unsupported_dynamic_quant(
        *dtypes, _mode(call), _dst_type_max(call), groups
    )
    return first_reason(limit, vendor.missing_reason(_BY_ROW, _variant(call)))


@kernel("npu_dynamic_quant", supports=VENDOR_OPTIONS, unsupported_reason=_unsupported_rows)
def by_row(call: QuantiseCall) -> AllocatedOutputs | None:
    if call.x.numel() == 0:
        call.scales.zero_()
        return None
    x, options = call.x.flatten(0, 2), _format(call)
    if call.per_tensor:
        options["quant_mode"] = _mode(call)
    if call.smooth is not None:
        options["smooth_scales"] = call.smooth[0] if call.group_ends is None else call.smooth
    if call.group_ends is not None:
        options["group_index"] = call.group_ends.clamp(0, len(x)).int()
    return AllocatedOutputs(*vendor.call(_BY_ROW, x, variant=_variant(call), **options))


def _block(call: QuantiseCall) -> tuple[int, int]:
    """A block that covers its whole axis may grow to the next size that the chip takes."""

    def fitted(size: int, axis: int, sizes: tuple[int, ...]) -> int:
        return size if size < axis else next((each for each in sizes if each >= size), size)

    chip, (_, _, rows, columns) = vendor.chip(), call.x.shape
    return (
        fitted(call.block.rows, rows, chip.block_rows),
        fitted(call.block.columns, columns, chip.block_columns),
    )


def _format(call: QuantiseCall) -> dict[str, Any]:
    # Older releases of torch_npu have no dst_type_max.
    limit = {"dst_type_max": largest} if (largest := _dst_type_max(call)) else {}
    return {"dst_type": FORMATS[call.codes.dtype].numbers[0], **limit}


def _dst_type_max(call: QuantiseCall) -> float:
    if not isinstance(call.rule, AscendRule):
        return 0.0
    largest = call.rule.largest_code
    return 0.0 if largest == FORMATS[call.codes.dtype].largest else largest


def _mode(call: QuantiseCall) -> str:
    return "pertensor" if call.per_tensor else "pertoken"


def _variant(call: QuantiseCall) -> str:
    return "dst_type_max" if _dst_type_max(call) else "quant_mode" if call.per_tensor else ""
