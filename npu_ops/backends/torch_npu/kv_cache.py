"""Writes a cache's rows in place, with the vendor's scatter."""

import torch
from torch import Tensor

from npu_ops._core.constraints import first_reason
from npu_ops.backends.interface import kernel
from npu_ops.backends.reference.quantisation.quantise import up_to_power_of_two
from npu_ops.backends.torch_npu import vendor
from npu_ops.formats import fp8
from npu_ops.formats.quantised import FORMATS
from npu_ops.ops.kv_cache.calls import WriteCall

_OPERATOR = "npu_scatter_nd_update_"
_OF_SIZE = {1: torch.int8, 2: torch.float16, 4: torch.float32, 8: torch.int64}
_LEAST_PEAK = 1e-4


def _target(cache: Tensor) -> Tensor | None:
    """Return [slots, ...], or else [pages, page_size, ...], if the vendor writes that in place."""
    pages, page_size = cache.shape[:2]
    evenly_spaced = 1 in (pages, page_size) or cache.stride(0) == page_size * cache.stride(1)
    target = cache.detach().flatten(0, 1) if evenly_spaced else cache.detach()
    if target.is_contiguous():
        return target
    spaced = target[0].is_contiguous() and target.stride(0) > target[0].numel()
    return target if spaced and vendor.chip().scatters_spaced_rows else None


def unsupported_caches(*caches: Tensor | None) -> str | None:
    copied = any(each is not None and _target(each) is None for each in caches)
    return first_reason(
        vendor.chip().first_limit("it would copy a cache with these gaps" if copied else None),
        vendor.missing_reason(_OPERATOR),
    )


def write(slots: Tensor, *pairs: tuple[Tensor, Tensor]) -> None:
    """Put each pair's rows into its cache. The caches have the same pages."""
    chip, (pages, page_size) = vendor.chip(), pairs[0][0].shape[:2]
    if any(each.numel() == 0 for each in pairs[0]):
        return
    count, source = pages * page_size, None
    if count > torch.iinfo(slots.dtype).max:
        slots = slots.long()
    if chip.scatter_skips:
        slots = slots.clamp(-1, count)
        slots.masked_fill_(slots == count, -1)
    else:
        # A skipped row repeats a kept one. If there is none, all rewrite what slot 0 holds.
        kept = slots.clamp(0, count - 1) == slots
        numbers, any_kept = torch.arange(len(slots), device=slots.device), kept.any()
        source = torch.where(kept, numbers, kept.float().argmax())
        slots = slots.index_select(0, source) * any_kept

    for cache, rows in pairs:
        target, dtype = _target(cache), cache.dtype
        assert target is not None
        if dtype not in chip.scattered or fp8.is_fp8(dtype):
            dtype = _OF_SIZE[dtype.itemsize]
        indices, rows = slots[:, None], rows.view(dtype)
        if target.ndim == cache.ndim:  # -1 becomes (-1, page_size - 1), which is before page 0 too
            indices = torch.stack([slots // page_size, slots % page_size], 1)
        if source is not None:
            rows = rows.contiguous().index_select(0, source)
            rows = torch.where(any_kept, rows, cache[0, 0].view(dtype))
        vendor.call(_OPERATOR, target.view(dtype), indices, rows)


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
    unsupported_reason=lambda call: unsupported_caches(call.cache, call.scale_cache),
)
def run(call: WriteCall) -> None:
    cache, slots, rows, scale_cache, power_of_two = call
    if scale_cache is None:
        write(slots, (cache, rows))
    else:
        codes, scales = quantised(rows, cache.dtype, scale_cache.shape[-1], power_of_two)
        write(slots, (cache, codes), (scale_cache, scales.to(scale_cache.dtype)))
