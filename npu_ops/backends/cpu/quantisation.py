"""Launches the C++ quantisation kernels."""

from npu_ops.backends.cpu.extension import fields, launch
from npu_ops.backends.interface import kernel, upcast_fp8
from npu_ops.formats import quantised
from npu_ops.ops.quantisation import calls
from npu_ops.ops.quantisation.calls import AscendRule, DequantiseCall, QuantiseCall


def _unsupported_reason(call: QuantiseCall | DequantiseCall) -> str | None:
    return "it has no hifloat8 kernel" if call.codes.dtype == quantised.HIFLOAT8 else None


@kernel(
    *calls.QUANTISING_OPS,
    supports=calls.VENDOR_OPTIONS | {"fine_grained_range", "use_ue8m0"},
    unsupported_reason=_unsupported_reason,
)
def quantise(call: QuantiseCall) -> object:
    if call.x.numel() == 0:
        call.check_values()
        return call.scales.detach().zero_()
    shared = fields(call, "x codes scales per_tensor live_rows smooth group_ends")
    shared |= {"block_rows": call.block.rows, "block_columns": call.block.columns}
    if isinstance(call.rule, AscendRule):
        return launch(
            "ascend_quantise", call, **shared, **fields(call.rule, "largest_code ceiling")
        )
    return launch("fastdeploy_quantise", call, **shared, **call.rule._asdict())


@kernel(
    "block_dequant",
    supports={"row_block_size", "col_block_size", "dtype"},
    unsupported_reason=_unsupported_reason,
)
def dequantise(call: DequantiseCall) -> object:
    if call.codes.numel() == 0:
        return None
    block = {"block_rows": call.block.rows, "block_columns": call.block.columns}
    scales = upcast_fp8(call.scales)
    return launch("dequantise", call, **fields(call, "codes out"), scales=scales, **block)
