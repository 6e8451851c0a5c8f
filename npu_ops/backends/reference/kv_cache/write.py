"""Writes into a paged cache, with no shape that depends on which slots are skipped."""

import torch
from torch import Tensor

from npu_ops.backends.interface import kernel
from npu_ops.backends.reference.quantisation.quantise import by_ascend_rule, up_to_power_of_two
from npu_ops.formats import mxfp4
from npu_ops.formats.fp8 import as_indexable, as_scales
from npu_ops.formats.keys import MXFP4
from npu_ops.ops.kv_cache.calls import PackedWriteCall, WriteCall
from npu_ops.ops.quantisation.calls import AscendRule, Block


def without_skips(target: Tensor, indices: Tensor, updates: Tensor) -> tuple[Tensor, Tensor]:
    """Make every row of `indices` [n, axes] point into `target`, to the same effect.

    A row that was outside it repeats a kept one, so that no shape depends on the values.
    """
    kept = (indices >= 0).all(1)
    for axis, column in enumerate(indices.unbind(1)):
        kept &= column < target.shape[axis]
    source = torch.where(kept, torch.arange(len(kept), device=kept.device), kept.int().argmax())
    indices = indices[source] * kept.any()
    return indices, torch.where(kept.any(), updates[source], target[indices[:1].unbind(1)])


def put(target: Tensor, indices: Tensor, updates: Tensor) -> None:
    if target.numel() and updates.numel():
        target = as_indexable(target.detach())
        indices, updates = without_skips(target, indices, as_indexable(updates))
        target[indices.unbind(1)] = updates


def quantised(
    x: Tensor, dtype: torch.dtype, groups: int, power_of_two: bool
) -> tuple[Tensor, Tensor]:
    """Return codes like x, and float32 [..., groups], by DeepSeek's rule."""
    if dtype == MXFP4.storage_dtype:
        return _in_mxfp4(x.float().unflatten(-1, (groups, mxfp4.GROUP)))
    rule = AscendRule(127 if dtype == torch.int8 else 448, 0.0, 1e-4, power_of_two)
    block = Block(1, x.shape[-1] // groups)
    codes, scales = by_ascend_rule(x.float()[..., None, :], block, rule, dtype, per_tensor=False)
    return codes[..., 0, :].view(dtype), scales[..., 0, :]


def _in_mxfp4(groups: Tensor) -> tuple[Tensor, Tensor]:
    amax = groups.abs().nan_to_num(0.0, 0.0).amax(-1)
    scales = up_to_power_of_two(amax.clamp(min=mxfp4.LARGEST * 2.0**-126) * (1 / mxfp4.LARGEST))
    return mxfp4.encode((groups / scales[..., None]).flatten(-2)), scales


@kernel("write_cache", "write_quantised_cache", supports={"use_ue8m0"})
def write(call: WriteCall) -> None:
    cache, slots, rows, scale_cache, power_of_two = call
    page_size = max(1, cache.shape[1])
    indices = torch.stack([slots // page_size, slots % page_size], 1).long()
    if scale_cache is not None:
        rows, scales = quantised(rows, cache.dtype, scale_cache.shape[-1], power_of_two)
        put(scale_cache, indices, as_scales(scales, scale_cache.dtype))
    put(cache, indices, rows.to(cache.dtype))


@kernel("write_packed_cache", supports={"use_ue8m0"})
def write_packed(call: PackedWriteCall) -> None:
    (values, scales, rope), split = call.cache, call.cache.value_width
    write(WriteCall(values, call.slots, call.rows[..., :split], scales, call.power_of_two))
    if rope is not None:
        write(WriteCall(rope, call.slots, call.rows[..., split:]))
