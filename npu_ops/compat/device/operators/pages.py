"""Writes rows into a paged cache, in the plain layout or in NZ's tiles."""

from torch import Tensor

import npu_ops
from npu_ops.compat.device.operators.arguments import expect_contiguous, expect_entries, is_real
from npu_ops.compat.torch_npu import _chip

_TILE_BYTES = 32


def expect_slots(name: str, slots: Tensor, cache: Tensor) -> None:
    expect_entries(name, slots, -1, cache.shape[0] * cache.shape[1] - 1)


def untiled(name: str, cache: Tensor) -> Tensor:
    """View a cache [pages, page, ...] whose memory is [pages, tiles, page, 32 bytes] by slot."""
    expect_contiguous(**{name: cache})
    return cache.view(len(cache), -1, cache.shape[1], _TILE_BYTES // cache.itemsize).transpose(1, 2)


def write(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Write `rows` to the flat `slots` of [pages, page, N, D]. Slot -1 is skipped."""
    if is_real(cache) and cache.numel():
        rows = rows.to(cache.dtype).reshape(slots.numel(), *cache.shape[2:])
        npu_ops.write_cache(cache.detach(), slots.flatten(), rows.detach(), backend=_chip.backend())
