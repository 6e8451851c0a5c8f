"""The tables and lengths that the layers on one device share during a forward pass."""

import math
from array import array
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from npu_ops.cache import PagedCache
from npu_ops.cache.group import Group
from npu_ops.integrations.transformers.v4.rope import Rope
from npu_ops.integrations.transformers.v4.steps import Span


class Piece:
    """Some consecutive new tokens, as the ops take them: padding is packed away."""

    def __init__(self, pool: PagedCache, span: Span, tokens: slice, device: torch.device) -> None:
        self.tokens, self._span, self._device = tokens, span, device
        self._tensor = partial(_on_device, pool, device)
        self._first, self._end = span.first + tokens.start, span.first + tokens.stop
        self._shape = len(span.starts), tokens.stop - tokens.start
        self._real: Tensor | None = None  # among all of its tokens, row by row
        self.query_lens: Tensor | None = None
        ends = [self._end] * len(span.ends)
        if span.counts is not None:
            counts = span.counts[:, self._first : self._end + 1]
            ends, new = counts[:, -1].tolist(), (counts[:, -1] - counts[:, 0]).tolist()
            if min(new) < self._shape[1]:
                self._real = counts.diff().flatten().nonzero()[:, 0].to(device)
                self.query_lens = self._tensor(array("i", new))
        self.key_lens = self._tensor(array("i", ends))
        self.layout = "BSND" if self._real is None else "TND"
        self._has_short_windows: dict[int, bool] = {}

    @cached_property
    def no_slots(self) -> Tensor:
        """-1 for each token."""
        shape = self._shape if self._real is None else self._real.shape
        return self._tensor(array("i", [-1]) * math.prod(shape), shape)

    def pack(self, x: Tensor) -> Tensor:
        """[batch, tokens, ...] -> the same, or [real tokens, ...] if any is padding."""
        return x if self._real is None else x.flatten(0, 1).index_select(0, self._real)

    def unpack(self, x: Tensor, padding: int = 0) -> Tensor:
        if self._real is None:
            return x
        whole = x.new_full((self._shape[0] * self._shape[1], *x.shape[1:]), padding)
        return whole.index_put_((self._real,), x).view(*self._shape, *x.shape[1:])

    def has_short_windows(self, window: int) -> bool:
        """Whether padding between real tokens takes places in a window, as stock has it."""
        if self._span.counts is None:
            return False
        if window not in self._has_short_windows:
            starts, ends = self._windows(window)
            is_real = ends > self._span.counts[:, self._first : self._end]
            is_short = is_real & (starts > (ends - window).clamp(min=0))
            self._has_short_windows[window] = bool(is_short.any())
        return self._has_short_windows[window]

    def window_indices(self, window: int) -> Tensor:
        starts, ends = (each[..., None, None].int() for each in self._windows(window))
        positions = starts + torch.arange(window, dtype=torch.int32, device="cpu")
        return self.pack(positions.masked_fill_(positions >= ends, -1).to(self._device))

    def _windows(self, window: int) -> tuple[Tensor, Tensor]:
        """Return where each token's window starts and ends among its sequence's real tokens."""
        ends, counts = torch.arange(self._first, self._end, device="cpu") + 1, self._span.counts
        starts = (ends - window).clamp(min=0)
        if counts is None:
            return starts.expand(self._shape), ends.expand(self._shape)
        return counts[:, starts], counts[:, ends]


class Pass:
    """Each part is made when a layer first asks for it."""

    def __init__(self, pool: PagedCache, span: Span, device: torch.device) -> None:
        self.pool, self.span, self.device = pool, span, device
        self._tables: dict[Group, Tensor] = {}
        self._slots: dict[Group, tuple[Tensor, bool]] = {}
        self._pieces: dict[tuple[int, int], Piece] = {}
        self._ropes: dict[str, tuple[object, Rope]] = {}
        self.whole = self.piece(0, span.tokens)

    def piece(self, start: int, stop: int) -> Piece:
        if (start, stop) not in self._pieces:
            self._pieces[start, stop] = Piece(self.pool, self.span, slice(start, stop), self.device)
        return self._pieces[start, stop]

    def table(self, group: Group) -> Tensor:
        if group not in self._tables:
            rows = len(self.span.starts)
            table = group.block_table(range(rows)) or array("i", [0]) * rows
            shape = rows, len(table) // rows
            self._tables[group] = _on_device(self.pool, self.device, table, shape)
        return self._tables[group]

    def slots(self, group: Group) -> tuple[Tensor, bool]:
        """Return the new rows' slots, sequence after sequence; and whether every row is kept."""
        if group not in self._slots:
            slots, rows_for = array("q"), group.kind.rows_for
            for seq, (start, end) in enumerate(zip(self.span.starts, self.span.ends, strict=True)):
                slots += group.slots(seq, rows_for(start), rows_for(end))
            self._slots[group] = _on_device(self.pool, self.device, slots), -1 not in slots
        return self._slots[group]

    def rope(self, kind: str, embeddings: tuple[Tensor, Tensor]) -> Rope:
        if kind not in self._ropes or self._ropes[kind][0] is not embeddings:
            self._ropes[kind] = embeddings, Rope.of(*embeddings)
        return self._ropes[kind][1]

    @cached_property
    def counts(self) -> Tensor:
        """transformers' compression mask, for the stock modules that still run."""
        span = self.span
        if span.counts is not None:
            return span.counts.to(self.device)
        counts = torch.arange(span.first + span.tokens + 1, device=self.device)
        return counts.expand(len(span.starts), -1)


def _on_device(
    pool: PagedCache,
    device: torch.device,
    numbers: "array[int]",
    shape: Sequence[int] | None = None,
) -> Tensor:
    shape = [len(numbers)] if shape is None else shape
    if device.type == "cpu" and numbers:  # it keeps their memory, which spares two ops
        return torch.from_numpy(np.ndarray(shape, numbers.typecode, numbers))
    return pool._tensor(numbers, device).view(shape)
