"""Adapts a quantisation call to the kernel, which takes one block a row."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from npu_ops.backends.interface import kernel
from npu_ops.backends.pypto import launch, runtime
from npu_ops.backends.pypto.runtime import Launch
from npu_ops.ops.quantisation.calls import BLOCK_OPTIONS, AscendRule, QuantiseCall

_ROW_GRAIN = 32  # int8 rows start on the chip's 32-byte boundaries
_LARGEST_BLOCK = 512 * 128


def _unsupported_reason(call: QuantiseCall) -> str | None:
    if call.codes.dtype != torch.int8:
        return "it writes only int8"
    if call.block.rows * call.block.columns > _LARGEST_BLOCK:
        return f"it takes blocks of up to {_LARGEST_BLOCK} values"
    if call.scales.numel() * _row_width(call) > runtime.LARGEST_TENSOR:
        return f"it takes tensors of up to {runtime.LARGEST_TENSOR} elements"
    return launch.unsupported(_variant(call), call.device)


def _variant(call: QuantiseCall) -> object:
    return call.x.dtype, _row_width(call)


@kernel(
    "npu_dynamic_block_quant",
    "npu_dynamic_quant",
    "fa_block_quant_preprocess",
    supports=BLOCK_OPTIONS,
    unsupported_reason=_unsupported_reason,
)
def run(call: QuantiseCall) -> None:
    if call.x.numel() == 0:
        call.scales.zero_()
        return
    assert isinstance(call.rule, AscendRule)
    x = _one_block_a_row(call)
    in_place = _blocks_are_rows(call) and call.codes.is_contiguous()
    codes = call.codes.view(x.shape) if in_place else torch.empty_like(x, dtype=torch.int8)
    scales = call.scales.contiguous()
    with launch.falling_back(_variant(call), call.device):
        launch.run(Launch("quantise_rows", (x,), (codes, scales.view(-1, 1)), call.rule.ceiling))
    if not in_place:
        rows, columns = call.block
        blocks = codes[:, : rows * columns].reshape(*scales.shape, rows, columns)
        matrices = blocks.transpose(3, 4).flatten(4).flatten(2, 3)
        call.codes.copy_(matrices[:, :, : call.x.shape[2], : call.x.shape[3]])
    if scales is not call.scales:
        call.scales.copy_(scales)


def _blocks_are_rows(call: QuantiseCall) -> bool:
    """Whether contiguous matrices hold their blocks one after another, as the kernel wants."""
    (rows, columns), (_, _, height, width) = call.block, call.x.shape
    whole = height % rows == 0 and width % columns == 0 and _row_width(call) == rows * columns
    return whole and (rows == 1 or columns == width)


def _one_block_a_row(call: QuantiseCall) -> Tensor:
    (rows, columns), x = call.block, call.x
    if x.shape[2] % rows or x.shape[3] % columns:
        x = pad(x, (0, -x.shape[3] % columns, 0, -x.shape[2] % rows))
    blocks: Tensor = x.unflatten(3, (-1, columns)).unflatten(2, (-1, rows)).transpose(3, 4)
    blocks = blocks.reshape(-1, rows * columns)
    spare = _row_width(call) - rows * columns
    return (pad(blocks, (0, spare)) if spare else blocks).contiguous()


def _row_width(call: QuantiseCall) -> int:
    return -(-call.block.rows * call.block.columns // _ROW_GRAIN) * _ROW_GRAIN
