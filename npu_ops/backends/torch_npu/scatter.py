"""Puts rows into paged caches in place, and skips the slots that are outside them."""

import math

import torch
from torch import Tensor

from npu_ops._core.constraints import first_reason
from npu_ops.backends.torch_npu import vendor
from npu_ops.formats import fp8

_BY_INDEX, _BY_SLOT = "npu_scatter_nd_update_", "npu_scatter_pa_kv_cache"
_OF_SIZE = {1: torch.int8, 2: torch.float16, 4: torch.float32, 8: torch.int64}


def unsupported_caches(*caches: Tensor | None) -> str | None:
    split = any(x is not None and x.numel() and not x[0, 0].is_contiguous() for x in caches)
    return first_reason(
        "it needs each of a cache's rows to be contiguous" if split else None,
        vendor.missing_reason(_BY_INDEX),
    )


def write(slots: Tensor, *pairs: tuple[Tensor, Tensor]) -> None:
    """Put each pair's rows into its cache. There are one or two caches, with the same pages."""
    chip, count = vendor.chip(), pairs[0][0].shape[:2].numel()
    if any(each.numel() == 0 for each in pairs[0]):
        return
    if count >= torch.iinfo(slots.dtype).max:
        slots = slots.long()
    if chip.scatter_skips:
        slots = _in_range_or_skipped(slots, count)
        for cache, rows in pairs:
            _by_index(cache, slots, rows)
    elif (
        chip.paged_scatter_skips
        and len(slots) <= count
        and all(cache.is_contiguous() for cache, _ in pairs)
        and vendor.missing_reason(_BY_SLOT) is None
    ):
        _by_slot(_in_range_or_skipped(slots, count), pairs)
    else:
        _without_skipping(slots, count, pairs)


def _in_range_or_skipped(slots: Tensor, count: int) -> Tensor:
    """No scatter checks the upper bound. A2 and A3 would mask int64 on their AI CPU."""
    slots = slots.clamp(-1, count)
    return slots.add_(slots == count, alpha=-1 - count)


def _by_slot(slots: Tensor, pairs: tuple[tuple[Tensor, Tensor], ...]) -> None:
    """The operator takes two caches of one dtype. So both go as bytes, and a lone one twice."""

    def as_bytes(tensor: Tensor, axes: int) -> Tensor:
        flat = tensor.detach().contiguous().as_strided((tensor.numel(),), (1,))
        return flat.view(torch.int8).view(*tensor.shape[:axes], 1, -1)

    caches, rows = [as_bytes(x, 2) for x, _ in pairs], [as_bytes(x, 1) for _, x in pairs]
    vendor.call(_BY_SLOT, rows[0], rows[-1], caches[0], caches[-1], slots, cache_mode="Norm")


def _without_skipping(slots: Tensor, count: int, pairs: tuple[tuple[Tensor, Tensor], ...]) -> None:
    """A skipped row repeats a kept one. If there is none, all rewrite what slot 0 holds."""
    kept = slots.clamp(0, count - 1) == slots
    any_kept, a_kept_one = kept.max(0)
    source = torch.where(kept, torch.arange(len(slots), device=slots.device), a_kept_one)
    slots = slots.index_select(0, source) * any_kept
    for cache, rows in pairs:
        repeated = _scatterable(rows).contiguous().index_select(0, source)
        _by_index(cache, slots, torch.where(any_kept, repeated, _scatterable(cache)[0, 0]))


def _scatterable(tensor: Tensor) -> Tensor:
    if tensor.dtype in vendor.chip().scattered and not fp8.is_fp8(tensor.dtype):
        return tensor.detach()
    return tensor.detach().view(_OF_SIZE[tensor.itemsize])


def _by_index(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    cache, rows, (pages, page_size) = _scatterable(cache), _scatterable(rows), cache.shape[:2]
    evenly_spaced = 1 in (pages, page_size) or cache.stride(0) == page_size * cache.stride(1)
    if evenly_spaced and _is_written_in_place(cache.flatten(0, 1)):
        vendor.call(_BY_INDEX, cache.flatten(0, 1), slots[:, None], rows)
    elif _is_written_in_place(cache):
        # -1 becomes (-1, page_size - 1), which is before page 0 too.
        vendor.call(_BY_INDEX, cache, torch.stack([slots // page_size, slots % page_size], 1), rows)
    else:
        _in_pieces(cache, slots.long(), rows)


def _is_written_in_place(target: Tensor) -> bool:
    spaced = target[0].is_contiguous() and target.stride(0) > target[0].numel()
    return target.is_contiguous() or (spaced and vendor.chip().scatters_spaced_rows)


def _in_pieces(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """View the cache's memory, gaps and all, as equal pieces, of which each row is a run."""
    (pages, page_size), width = cache.shape[:2], cache[0, 0].numel()
    piece = math.gcd(width, *cache.stride()[:2])
    per_page, per_slot, run = (each // piece for each in (*cache.stride()[:2], width))
    count = (pages - 1) * per_page + (page_size - 1) * per_slot + run
    first = slots // page_size * per_page + slots % page_size * per_slot
    places = first[:, None] + torch.arange(run, device=slots.device)
    indices = places.where(slots[:, None] >= 0, -1).view(-1, 1)
    memory = cache.as_strided((count, piece), (piece, 1))
    vendor.call(_BY_INDEX, memory, indices, rows.reshape(-1, piece))
