"""Gives the vendor caches that have gaps. CANN copies or refuses most of those."""

import math

import torch
from torch import Tensor

from npu_ops._core.torch_private import is_alias
from npu_ops.backends.torch_npu import vendor
from npu_ops.batch import Placement
from npu_ops.formats import fp8

_WIDEST_GAP = 1 << 14  # bytes that are worth gathering with a row


def in_place(cache: Tensor, keys: Placement, operator: str) -> Tensor | None:
    """Return a canonical cache as `operator` reads it with no copy, or None if it cannot."""
    if cache.is_contiguous():
        return cache
    spaced = keys.table is not None and operator in vendor.chip().reads_spaced_pages
    return whole_pages(cache) if spaced else None


def whole_pages(cache: Tensor) -> Tensor | None:
    """Return a cache whose only gaps are between pages, or None if it has others."""
    if cache.is_contiguous():
        return cache
    if not (cache[0].is_contiguous() and cache.stride(0) > cache[0].numel()):
        return None
    # CANN checks the strides of axes of size 1 too.
    within_page = (math.prod(cache.shape[axis + 1 :]) for axis in range(1, cache.ndim))
    return cache.as_strided(cache.shape, (cache.stride(0), *within_page))


def with_whole_pages(cache: Tensor) -> Tensor:
    """As `whole_pages`, through a copy if need be."""
    readable = whole_pages(cache)
    return copied(cache) if readable is None else readable


def copied(cache: Tensor) -> Tensor:
    return fp8.as_indexable(cache).contiguous().view(cache.dtype)


def lies_in_rows(codes: Tensor, first: int, part: Tensor, byte: int) -> bool:
    """Whether `part` is at `byte` in the rows that hold `codes`, which start at offset `first`."""
    size = part.itemsize
    return (
        is_alias(codes, part)
        and part.storage_offset() * size == first + byte
        and part.stride(3) == 1
        and all(codes.shape[i] == 1 or part.stride(i) * size == codes.stride(i) for i in (0, 1))
    )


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
