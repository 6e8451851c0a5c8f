"""Gives the vendor caches that have gaps. CANN copies or refuses most of those."""

import math

import torch
from torch import Tensor

from npu_ops.backends.torch_npu import vendor
from npu_ops.formats import fp8
from npu_ops.layout import Placement

_WIDEST_GAP = 1 << 14  # bytes that are worth gathering with a row


def in_place(cache: Tensor, keys: Placement, operator: str) -> Tensor | None:
    """Return a canonical cache as `operator` reads it with no copy, or None if it cannot."""
    if cache.is_contiguous():
        return cache
    spaced = keys.table is not None and operator in vendor.chip().reads_spaced_pages
    if not (spaced and cache[0].is_contiguous() and cache.stride(0) > cache[0].numel()):
        return None
    # CANN checks the strides of axes of size 1 too.
    within_page = (math.prod(cache.shape[axis + 1 :]) for axis in range(1, cache.ndim))
    return cache.as_strided(cache.shape, (cache.stride(0), *within_page))


def gather_pages(cache: Tensor, pages: Tensor) -> Tensor:
    """cache[pages], in any shape."""
    if cache.is_contiguous():
        return fp8.as_indexable(cache).index_select(0, pages).view(cache.dtype)
    if cache[0].is_contiguous():
        return gather(cache.flatten(1)[:, None, None], pages, torch.zeros_like(pages))
    inner = torch.arange(cache.shape[1], dtype=pages.dtype, device=pages.device)
    return gather(cache, *(x.flatten() for x in torch.broadcast_tensors(pages[:, None], inner)))


def gather(cache: Tensor, outer: Tensor, inner: Tensor) -> Tensor:
    """cache[outer, inner, 0], for flat indices.

    CANN copies all of a strided tensor before it indexes it. So this takes rows with their gaps,
    from a contiguous view of the same memory, and drops the gaps afterwards.
    """
    items = fp8.as_indexable(cache)[:, :, 0]
    (outers, inners, width), (outer_stride, pitch, step) = items.shape, items.stride()
    pitch = pitch if inners > 1 else outer_stride
    if step == 1 and 0 <= (pitch - width) * items.itemsize <= _WIDEST_GAP:
        per_outer, offset = outer_stride // pitch, int(items.storage_offset())
        rows, stored = (outers - 1) * per_outer + inners, items.untyped_storage().nbytes()
        column = max(0, offset + rows * pitch - stored // items.itemsize)
        if outer_stride % pitch == 0 and column <= offset:
            whole = items.as_strided((rows, pitch), (pitch, 1), offset - column)
            taken = whole.index_select(0, outer * per_outer + inner)
            return taken[:, column : column + width].view(cache.dtype)
    return items[outer, inner].view(cache.dtype)
