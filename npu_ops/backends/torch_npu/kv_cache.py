"""The cache writers: DeepSeek's rule for quantising rows, and then the vendor's scatter."""

import torch
from torch import Tensor

from npu_ops.backends.interface import kernel
from npu_ops.backends.reference.kv_cache import write
from npu_ops.backends.reference.quantisation.quantise import up_to_power_of_two
from npu_ops.backends.torch_npu import scatter, vendor
from npu_ops.formats import fp8
from npu_ops.formats.keys import MXFP4
from npu_ops.formats.quantised import FORMATS
from npu_ops.ops.kv_cache.calls import PackedWriteCall, WriteCall

_LEAST_PEAK = 1e-4


def quantised(
    x: Tensor, dtype: torch.dtype, groups: int, power_of_two: bool
) -> tuple[Tensor, Tensor]:
    """Return codes like x, and float32 [..., groups], by DeepSeek's rule.

    The vendor's quantisers have no floor, no rule for NaN and, on most chips, no float32 input.
    """
    grouped, largest = x.float().unflatten(-1, (groups, -1)), FORMATS[dtype].largest
    peak = grouped.abs().nan_to_num_(0.0, 0.0).amax(-1, keepdim=True)
    scales = peak.clamp_(min=_LEAST_PEAK) / largest
    if power_of_two:
        scales = up_to_power_of_two(scales)
    steps = (grouped / scales).flatten(-2)
    if dtype == torch.int8:
        codes = steps.nan_to_num_(0.0, largest, -largest).round_().to(dtype)
    else:
        codes = vendor.to_fp8(steps.clamp_(-largest, largest), dtype)
    return codes, scales[..., 0]


@kernel(
    "write_cache",
    "write_quantised_cache",
    supports={"use_ue8m0"},
    unsupported_reason=lambda call: scatter.unsupported_caches(call.cache, call.scale_cache),
)
def run(call: WriteCall) -> None:
    cache, slots, rows, scale_cache, power_of_two = call
    if scale_cache is None:
        scatter.write(slots, (cache, rows))
    else:
        quantise = write.quantised if cache.dtype == MXFP4.storage_dtype else quantised
        codes, scales = quantise(rows, cache.dtype, scale_cache.shape[-1], power_of_two)
        scales = fp8.as_scales(scales, scale_cache.dtype)
        scatter.write(slots, (cache, codes), (scale_cache, scales))


@kernel(
    "write_packed_cache",
    supports={"use_ue8m0"},
    unsupported_reason=lambda call: scatter.unsupported_caches(*call.cache),
)
def write_packed(call: PackedWriteCall) -> None:
    (values, scales, rope), split = call.cache, call.cache.value_width
    rows = call.rows[..., :split]
    rows = rows.to(values.dtype) if scales is None else rows
    run(WriteCall(values, call.slots, rows, scales, call.power_of_two))
    if rope is not None:
        scatter.write(call.slots, (rope, call.rows[..., split:].to(rope.dtype)))
