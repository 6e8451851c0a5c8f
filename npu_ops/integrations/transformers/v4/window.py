"""Writes a layer's new rows to its sliding window."""

import numpy as np
import torch
from torch import Tensor

import npu_ops
from npu_ops.integrations.transformers.v4.passes import Pass
from npu_ops.integrations.transformers.v4.streams import Stream


def write(window: Stream, shared: Pass, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Cache [real tokens, 1, D]. Return the pages and the table that the new tokens attend to."""
    pages, table = window.pages, shared.table(window.group)
    slots, keeps_all = shared.slots(window.group)
    rows = rows if rows.dtype == pages.dtype else rows.to(pages.dtype)
    npu_ops.write_cache(pages, slots, rows)
    return (pages, table) if keeps_all else _for_a_long_prompt(window, shared, rows)


def _for_a_long_prompt(window: Stream, shared: Pass, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The pool keeps only the prompt's end, so each layer in turn puts all of it in pages."""
    group, span, size = window.group, shared.span, window.group.layout.page_size
    table = np.full(shared.table(group).shape, -1, np.int32)
    old: list[int] = []  # the pool's pages that the first queries read
    places: list[int] = []
    slots, count = [], 0
    for seq, (start, end) in enumerate(zip(span.starts, span.ends, strict=True)):
        first = group.kind.first_needed(start) // size
        new, last = -(-start // size), -(-end // size)
        table[seq, first:last] = range(count, count + last - first)
        slots.append(np.arange(start, end) + (count - first) * size)
        old += group.table.of(seq).pages[first:new]
        places += range(count, count + new - first)
        count += last - first
    pages = rows.new_empty(count, size, *rows.shape[1:])
    if old:
        pages[places] = window.pages[old]
    npu_ops.write_cache(pages, torch.from_numpy(np.concatenate(slots)).to(rows.device), rows)
    return pages, torch.from_numpy(table).to(rows.device)
