"""Rows of the packed formats whose pages hold all their values, and then all their scales.

`pages` is [pages, page_size, 1, bytes]. A row is its first `split` bytes, and then its scales.
"""

import torch
from torch import Tensor


def read(pages: Tensor, split: int, slots: slice) -> Tensor:
    """Return uint8 [rows, 1, bytes]."""
    place = _place(pages, slots)
    return torch.cat([section[place] for section in _sections(pages, split)], -1)[:, None]


def write(pages: Tensor, split: int, slots: slice, rows: Tensor) -> None:
    place, parts = _place(pages, slots), rows.view(torch.uint8)[:, 0].tensor_split([split], -1)
    for section, part in zip(_sections(pages, split), parts, strict=True):
        section[place] = part


def with_short_last_page(pages: Tensor, split: int, count: int) -> Tensor:
    """Return the first rows as [count, 1, bytes], with the last page laid out as a smaller one."""
    whole, rest = divmod(count, pages.shape[1])
    last = [section[whole, :rest] for section in _sections(pages, split)]
    parts = [each.flatten() for each in (pages[:whole].view(torch.uint8), *last)]
    return torch.cat(parts).view(pages.dtype).view(count, *pages.shape[2:])


def _sections(pages: Tensor, split: int) -> list[Tensor]:
    size = pages.shape[1]
    sections = pages.view(torch.uint8).flatten(1).tensor_split([size * split], 1)
    return [section.unflatten(1, (size, section.shape[1] // size)) for section in sections]


def _place(pages: Tensor, slots: slice) -> tuple[Tensor, Tensor]:
    numbers = torch.arange(slots.start, slots.stop, device=pages.device)
    return numbers // pages.shape[1], numbers % pages.shape[1]
