"""A pool's streams of one kind, with their page table and their room."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from npu_ops.cache.layout import Kind, Layout
from npu_ops.cache.page_table import Held, PageTable
from npu_ops.cache.storage import Storage
from npu_ops.cache.undo import UndoLog, assign
from npu_ops.errors import CacheFileError, CacheFull
from npu_ops.formats.fp8 import as_indexable

# A window's room shrinks once it has touched this many times the pages in use, and a few more.
_SHRINK_FACTOR, _SHRINK_MARGIN = 4, 8


class Group:
    """Its methods count rows, which `kind` converts tokens to."""

    def __init__(self, kind: Kind, storage: Storage) -> None:
        self.kind, self.storage, self.layout = kind, storage, storage.layout
        self.table = self._empty_table()

    def clear(self, log: UndoLog) -> None:
        assign(log, self, "table", self._empty_table())
        self.storage.clear(log)

    def reserve(self, log: UndoLog, pages: int, groups: Sequence["Group"]) -> None:
        """Have this many pages. If the budget needs it, the other groups give up unused room."""
        others = self._beside(groups)
        if pages > self.storage.capacity and not self.storage.spilled:
            lacking = self.storage.bytes_over_budget(pages, _rooms(others))
            if 0 < lacking <= sum(other._unused_bytes for other in others):
                for group in groups:  # an undo takes the room back, and so what grew into it
                    group.storage.restore_on_undo(log)
                for other in sorted(others, key=lambda other: -other._unused_bytes):
                    if self.storage.bytes_over_budget(pages, _rooms(others)):
                        other._compact(log, groups)
        self.storage.reserve(log, pages, _rooms(others))

    def claim(
        self, log: UndoLog, seq: int, first: int, end: int, wanted: int, groups: Sequence["Group"]
    ) -> None:
        """As `PageTable.claim`, with the room and the copies that it needs."""
        table, held = self.table, self.table.of(seq)
        if first == held.length and table.has_room(seq, end):  # most decode steps need no page
            self.storage.reserve(log, 0)
            assign(log, held, "claimed", end)
            return
        self.reserve(log, table.capacity_to_claim(seq, first, end, wanted), groups)
        for shared, own in table.claim(log, seq, first, end, wanted):
            for stream in self.storage.pages.values():
                stream[own] = stream[shared]

    def write(self, seq: int, first: int, count: int, rows: Mapping[str, Tensor]) -> None:
        """Rows whose pages are not kept are left out."""
        done = 0
        for run in self.table.runs(seq, first, first + count):
            size = run.stop - run.start
            if self._is_kept(run):
                for name, given in rows.items():
                    part = given if size == count else given[done : done + size]
                    self.storage.write(name, run, part.detach())
            done += size

    def read(self, seq: int, first: int, end: int, names: Iterable[str]) -> dict[str, Tensor]:
        runs = list(self.table.runs(seq, first, end))
        return {name: self.storage.read(name, runs) for name in names}

    def slots(self, seq: int, first: int, end: int) -> "array[int]":
        """Return each row's slot, or -1 if its page is not kept."""
        slots = array("q")
        for run in self.table.runs(seq, first, end):
            if not self._is_kept(run):
                slots += array("q", [-1]) * (run.stop - run.start)
            elif run.stop - run.start == 1:
                slots.append(run.start)
            else:
                slots.frombytes(np.arange(run.start, run.stop, dtype=np.int64).tobytes())
        return slots

    def block_table(self, seqs: Sequence[int]) -> "array[int]":
        """Return the sequences' pages, each padded with 0 to the same number."""
        rows = [self.table.of(seq).pages for seq in seqs]
        width, table = max(map(len, rows), default=0), array("i")
        for pages in rows:
            table += pages
            table += array("i", [0]) * (width - len(pages))
        return table

    def saved(self, seq: int, floor: int) -> Held:
        """Return `seq`'s entry, with only the pages that it needs from `floor` tokens on."""
        held = self.table.written(seq)
        held.dropped = self.kind.first_needed(floor) // self.layout.page_size
        return held

    def shrink(self, log: UndoLog, groups: Sequence["Group"]) -> None:
        """Move to a smaller room, if a long prompt or a large batch has left this one empty."""
        if self.table.pages_touched > _SHRINK_FACTOR * self.table.pages_in_use + _SHRINK_MARGIN:
            with suppress(CacheFull, CacheFileError):  # the old room still serves
                self._compact(log, groups)

    @property
    def _least_pages(self) -> int:
        return max(1, self.table.pages_in_use)  # the vendor's compressor takes no empty cache

    @property
    def _unused_bytes(self) -> int:
        return max(0, self.storage.memory_bytes - self._least_pages * self.layout.page_bytes)

    def _beside(self, groups: Iterable["Group"]) -> list["Group"]:
        """Return the groups that share its budget."""
        return [each for each in groups if each is not self and each.layout.streams]

    def _compact(self, log: UndoLog, groups: Iterable["Group"]) -> None:
        """Move to a room with no free pages."""
        old = self.storage
        storage = Storage(self.layout, old.devices, old.memory_budget, old.spill_dir)
        storage.reserve(log, self._least_pages, _rooms(self._beside(groups)))
        table, pages = self.table.compacted()
        for name, stream in storage.pages.items():
            index = torch.tensor(pages, dtype=torch.int64, device=stream.device)
            source, target = as_indexable(old.pages[name]), as_indexable(stream)[: len(pages)]
            torch.index_select(source, 0, index, out=target)
        assign(log, self, "table", table)
        assign(log, self, "storage", storage)

    def _is_kept(self, run: slice) -> bool:
        return bool(run.start >= self.table.spare * self.layout.page_size)

    def _empty_table(self) -> PageTable:
        # `compress` takes page 0 of a state to mean that nothing is stored.
        return PageTable(self.layout.page_size, spare=1 if self.kind.state_groups else 0)


def _rooms(groups: Iterable[Group]) -> list[Storage]:
    return [group.storage for group in groups]


def groups_of(
    layout: Layout,
    devices: Mapping[str, torch.device],
    memory_budget: int | None,
    spill_dir: Path | None,
) -> list[Group]:
    """Return an empty group for each kind of stream. The first is the plain one."""
    return [
        Group(kind, Storage(own, {x: devices[x] for x in own.streams}, memory_budget, spill_dir))
        for kind, own in layout.by_kind().items()
    ]
