"""Writes into a paged cache, with no shape that depends on which slots are skipped."""

import torch
from torch import Tensor

from npu_ops.backends.interface import kernel
from npu_ops.backends.reference.quantisation.quantise import by_ascend_rule
from npu_ops.formats.fp8 import as_indexable
from npu_ops.ops.kv_cache.calls import WriteCall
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
    rule = AscendRule(127 if dtype == torch.int8 else 448, 0.0, 1e-4, power_of_two)
    block = Block(1, x.shape[-1] // groups)
    codes, scales = by_ascend_rule(x.float()[..., None, :], block, rule, dtype, per_tensor=False)
    return codes[..., 0, :].view(dtype), scales[..., 0, :]


@kernel("write_cache", "write_quantised_cache", supports={"use_ue8m0"})
def write(call: WriteCall) -> None:
    cache, slots, rows, scale_cache, power_of_two = call
    page_size = max(1, cache.shape[1])
    indices = torch.stack([slots // page_size, slots % page_size], 1).long()
    if scale_cache is not None:
        rows, scales = quantised(rows, cache.dtype, scale_cache.shape[-1], power_of_two)
        put(scale_cache, indices, scales.to(scale_cache.dtype))
    put(cache, indices, rows.to(cache.dtype))
