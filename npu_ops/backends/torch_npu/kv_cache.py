"""The cache writers: DeepSeek's rule for quantising rows, and then the vendor's scatter."""

import torch
from torch import Tensor

from npu_ops.backends.interface import kernel
from npu_ops.backends.reference.quantisation.quantise import up_to_power_of_two
from npu_ops.backends.torch_npu import scatter, vendor
from npu_ops.formats.quantised import FORMATS
from npu_ops.ops.kv_cache.calls import WriteCall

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
        codes, scales = quantised(rows, cache.dtype, scale_cache.shape[-1], power_of_two)
        scatter.write(slots, (cache, codes), (scale_cache, scales.to(scale_cache.dtype)))
