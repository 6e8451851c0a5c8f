"""Which keys each query sees and where they are stored, in the one form that back ends get.

Each (outer, inner) slot of a canonical query is a row, which belongs to one request and sees that
request's keys [start, end).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.layout import check_indices


class Placement(NamedTuple):
    """How a canonical tensor holds the requests' tokens.

    With a table, outer is the page. If packed, outer is 1 and the requests follow each other.
    Otherwise outer is the request.
    """

    outer: int
    inner: int
    packed: bool
    table: Tensor | None
    lens: Tensor | None  # None: all of inner
    lens_name: str  # this and table_name are for error messages
    ratio: int = 1  # the tokens that `lens` counts for each row that is stored
    table_name: str = "block_table"

    @property
    def capacity(self) -> int:
        """The most rows that one request can have."""
        return self.inner if self.table is None else self.table.shape[1] * self.inner

    @property
    def most_tokens(self) -> int:
        """An unfinished group of tokens needs no row."""
        return (self.capacity + 1) * self.ratio - 1

    def tokens(self, device: torch.device) -> Tensor:
        if self.lens is None:
            return torch.full((self.outer,), self.inner, dtype=torch.int64, device=device)
        return self.lens.long().clamp(0, self.most_tokens)

    def lengths(self, device: torch.device) -> Tensor:
        """Return each request's number of rows."""
        return self.rows_for(self.tokens(device))

    def rows_for(self, tokens: Tensor) -> Tensor:
        return tokens if self.ratio == 1 else tokens // self.ratio

    def locate(self, request: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (outer, inner) index of positions in requests, clamped into the tensor."""
        if self.table is not None:
            entry = torch.broadcast_tensors(request, (position // self.inner).long())
            return self.table[entry].long().clamp(0, self.outer - 1), position % self.inner
        if self.packed:
            lengths = self.lengths(request.device)
            offset = (_ends(lengths) - lengths)[request]
            return torch.zeros_like(request), (offset + position).clamp(0, self.inner - 1)
        return request, position

    def check_values(self, first: Tensor | None = None) -> None:
        """Pages that end before a request's `first` position are not used."""
        if self.lens is None:
            return
        checks.check_lengths(self.lens_name, self.lens, self.most_tokens)
        lengths = self.lengths(self.lens.device)
        if self.packed and (total := int(lengths.sum())) > self.inner:
            expected = f"per-request (not cumulative) lengths that sum to at most {self.inner}"
            checks.refuse(self.lens_name, expected, f"a sum of {total}")
        if self.table is not None:
            self.check_pages(torch.zeros_like(lengths) if first is None else first, lengths)

    def entries_for(self, start: Tensor, end: Tensor) -> Tensor:
        """Mark the table's entries that hold each request's positions [start, end)."""
        assert self.table is not None
        begins = torch.arange(self.table.shape[1], device=self.table.device) * self.inner
        start, end = start[:, None], end[:, None]
        return (start < end) & (begins < end) & (begins + self.inner > start)

    def check_pages(self, start: Tensor, end: Tensor, least: int = 0) -> None:
        assert self.table is not None
        pages = self.table.long()
        outside = self.entries_for(start, end) & ((pages < least) | (pages >= self.outer))
        expected = f"a page id from {least} to {self.outer - 1} (the cache has {self.outer} pages)"
        checks.check_entries(self.table_name, self.table, outside, expected)


class Rows(NamedTuple):
    """int64 [outer, inner] each. A row that sees nothing has start == end == 0."""

    request: Tensor
    start: Tensor
    end: Tensor


class Batch(NamedTuple):
    """Which keys each query sees. csrc/ops/batch.h reads the same fields."""

    requests: int
    queries: Placement
    keys: Placement
    causal: bool
    key_ranges: Tensor | None  # [outer, inner, 2]
    window: int | None = None  # a query sees no more than this many keys, the last ones

    def rows(self, device: torch.device) -> Rows:
        """Spell out every row, with no host synchronisation."""
        request, tokens_left = self._query_slots(device)
        start = torch.zeros_like(request)
        if self.requests == 0:
            return Rows(request, start, start)
        end = self.keys.tokens(device)[request]
        if self.causal:
            end = end - (tokens_left - 1)
        end = self.keys.rows_for(end)
        if self.window is not None:
            start = (end - self.window).clamp(min=0)
        if self.key_ranges is not None:
            start = self.key_ranges[..., 0].long().clamp(min=0)
            end = torch.minimum(end, self.key_ranges[..., 1])
        sees = (tokens_left > 0) & (start < end)
        return Rows(request, start * sees, end * sees)

    def live_rows(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return each slot's request, and whether it holds a query and not padding."""
        request, tokens_left = self._query_slots(device)
        return request, tokens_left > 0

    def check_values(self) -> None:
        self.queries.check_values()
        self.keys.check_values(self._first_in_window())
        if self.key_ranges is not None:
            _, tokens_left = self._query_slots(self.key_ranges.device)
            ranges = self.key_ranges
            negative = (ranges < 0) & (tokens_left > 0)[..., None]
            if self.queries.packed:
                ranges, negative = ranges[0], negative[0]
            checks.check_entries("key_ranges", ranges, negative, "a position of 0 or more")

    def check_positions(self, indices: Tensor, layout: str, name: str = "indices") -> None:
        """Check canonical `indices` against their requests' lengths."""
        if self.requests:
            request, live = self.live_rows(indices.device)
            keys = self.keys.lengths(indices.device)[request][..., None, None]
            bad = live[..., None, None] & ((indices < -1) | (indices >= keys))
            check_indices(indices, bad, layout, "a position below its request's length", name)

    def _first_in_window(self) -> Tensor | None:
        """Return the first position that each request's first query sees."""
        if self.window is None or self.keys.lens is None:
            return None
        later = self.queries.lengths(self.keys.lens.device) - 1 if self.causal else 0
        return (self.keys.lens.long() - later - self.window).clamp(min=0)

    def _query_slots(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Return each slot's request, and that request's queries from the slot on."""
        queries = self.queries
        slot = torch.arange(queries.inner, device=device).expand(queries.outer, -1)
        if self.requests == 0:
            return torch.zeros_like(slot), torch.zeros_like(slot)
        lengths = queries.lengths(device)
        if not queries.packed:
            request = torch.arange(queries.outer, device=device)[:, None].expand_as(slot)
            return request, lengths[request] - slot
        ends = _ends(lengths)
        request = _ended_by(ends, slot).clamp(max=self.requests - 1)
        return request, ends[request] - slot


def _ends(lengths: Tensor) -> Tensor:
    if lengths.device.type == "npu":  # A2 and A3 sum int64 on their slow AI CPU
        return lengths.cumsum(0, dtype=torch.int32).long()
    return lengths.cumsum(0)


def _ended_by(ends: Tensor, slot: Tensor) -> Tensor:
    """Count the requests that end at or before each slot."""
    if ends.device.type == "npu":  # every chip searches on its AI CPU
        return (ends <= slot[..., None]).sum(-1, dtype=torch.int32).long()
    return torch.searchsorted(ends, slot, right=True)
