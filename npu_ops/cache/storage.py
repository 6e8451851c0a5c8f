"""The room under a pool's streams of one kind: a tensor for each, in memory or in a mapped file."""

import mmap
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from npu_ops.cache import packed_pages
from npu_ops.cache.layout import Layout, Stream
from npu_ops.cache.spill import SpillFile, rows_over
from npu_ops.cache.undo import UndoLog, assign
from npu_ops.errors import CacheFileError, CacheFull
from npu_ops.formats.fp8 import as_indexable

# A spill file leaves holes for this much growth. Only past that is it copied to a larger one.
_SPILL_GROWTH, _LEAST_SPILL_BYTES = 64, 4 << 30


class _Room(NamedTuple):
    """Replaced as a whole, so that its parts always agree."""

    capacity: int  # in pages
    rows: dict[str, Tensor]  # for each stream, [slots, ...]
    pages: dict[str, Tensor]  # the same memory, as [pages, page_size, ...]
    file: SpillFile | None


class _SpillFile:
    """Named by old pickles of spilled caches. Their descriptor numbers must never be used."""


class Storage:
    def __init__(
        self,
        layout: Layout,
        devices: Mapping[str, torch.device],
        memory_budget: int | None,
        spill_dir: Path | None,
    ) -> None:
        self.layout, self.devices = layout, devices
        self.memory_budget, self.spill_dir = memory_budget, spill_dir
        self._page_bytes = layout.page_bytes
        self._room = self._in_memory(0)

    @property
    def capacity(self) -> int:
        return self._room.capacity

    @property
    def spilled(self) -> bool:
        return self._room.file is not None

    @property
    def memory_bytes(self) -> int:
        return 0 if self.spilled else self.capacity * self._page_bytes

    @property
    def rows(self) -> dict[str, Tensor]:
        return self._own_room().rows

    @property
    def pages(self) -> dict[str, Tensor]:
        return self._own_room().pages

    def clear(self, log: UndoLog) -> None:
        assign(log, self, "_room", self._in_memory(0))

    def restore_on_undo(self, log: UndoLog) -> None:
        assign(log, self, "_room", self._room)

    def write(self, name: str, run: slice, rows: Tensor) -> None:
        if (split := self.layout.streams[name].scales_from) is None:
            self.rows[name][run] = rows
        else:
            packed_pages.write(self.pages[name], split, run, rows)

    def read(self, name: str, runs: Iterable[slice]) -> Tensor:
        stored, split = self.rows[name], self.layout.streams[name].scales_from
        # As bytes, since not every device can join fp8.
        parts = [
            packed_pages.read(self.pages[name], split, run) if split else as_indexable(stored)[run]
            for run in list(runs) or [slice(0, 0)]
        ]
        return torch.cat(parts).view(stored.dtype)

    def piece(self, name: str, page: int, count: int) -> Tensor:
        """Return [count, ...] from the start of a page, as a file holds it: if possible, a view."""
        size, split = self.layout.page_size, self.layout.streams[name].scales_from
        if split is None or count % size == 0:
            return self.rows[name][page * size : page * size + count]
        return packed_pages.with_short_last_page(self.pages[name][page:], split, count)

    def put_piece(self, name: str, page: int, piece: Tensor) -> None:
        size, split = self.layout.page_size, self.layout.streams[name].scales_from
        first, whole = page * size, len(piece) - (len(piece) % size if split else 0)
        self.rows[name][first : first + whole] = piece[:whole]
        if split and whole < len(piece):
            rest = packed_pages.read(piece[None, whole:], split, slice(0, len(piece) - whole))
            self.write(name, slice(first + whole, first + len(piece)), rest)

    def bytes_over_budget(self, pages: int, beside: Iterable["Storage"]) -> int:
        """Return by how much this many pages in memory would exceed the shared budget."""
        if self.memory_budget is None:
            return 0
        left = max(0, self.memory_budget - sum(other.memory_bytes for other in beside))
        return max(0, pages * self._page_bytes - left)

    def reserve(self, log: UndoLog, pages: int, beside: Sequence["Storage"] = ()) -> None:
        """Have at least this many pages. Those `beside` it share the budget."""
        if pages <= self._own_room().capacity:
            return
        budget, taken = self.memory_budget, sum(other.memory_bytes for other in beside)
        if not self.spilled and not self.bytes_over_budget(pages, beside):
            roomy = max(pages, 2 * self.capacity)
            if budget is not None and self._page_bytes:
                most = (budget - taken) // self._page_bytes
                if beside:  # leave them room to grow
                    roomy = min(roomy, pages + (most - pages) // 4)
                elif 2 * roomy > most:  # from above half, the next move would exceed the budget
                    roomy = most
            # Not logged, since the old memory must go at once for the budget to hold.
            self._room = _first_that_fits(self._grown_in_memory, [roomy, pages])
        elif self.spill_dir is not None:
            roomy = max(pages, self.capacity * 5 // 4)
            grown = _first_that_fits(partial(self._grown_on_disk, log), [roomy, pages])
            assign(log, self, "_room", grown)
        else:
            raise CacheFull(
                f"the cache needs {taken + pages * self._page_bytes} bytes, its memory_budget is "
                f"{budget}, and it has no spill_dir"
            )

    def _own_room(self) -> _Room:
        room = self._room
        if room.file is not None and room.file.process != os.getpid():
            raise CacheFileError(
                f"this cache was spilled by process {room.file.process}, which may still write to "
                "it. A forked process needs a copy: send one through a queue, or save and load it"
            )
        return room

    def _grown_in_memory(self, pages: int) -> _Room:
        try:
            return self._moved_to(self._in_memory(pages))
        except (OSError, torch.OutOfMemoryError) as error:
            size, where = pages * self._page_bytes, sorted(set(map(str, self.devices.values())))
            raise CacheFull(
                f"no room for a cache of {size} bytes on {', '.join(where)}: {error}"
            ) from None

    def _grown_on_disk(self, log: UndoLog, pages: int) -> _Room:
        file, size = self._room.file, self.layout.page_size
        first = self.capacity * size
        try:
            if file is None or pages * size > file.most_slots:
                file, first = self._new_file(pages), 0
            log.append(partial(file.release, first))
            room = self._room_of(file.allocate(first, pages * size), pages, file)
        except OSError as error:
            if file is not None:
                file.release(first)
            cause = f"cannot spill {pages * self._page_bytes} bytes ({error.strerror})"
            raise CacheFileError(error.errno, cause, str(self.spill_dir)) from None
        return room if first else self._moved_to(room)

    def _new_file(self, pages: int) -> SpillFile:
        assert self.spill_dir is not None
        streams, size = self.layout.streams, self.layout.page_size
        roomy = max(pages * _SPILL_GROWTH, _LEAST_SPILL_BYTES // self._page_bytes)
        with suppress(OSError):  # a limit on file sizes or on address space counts the holes
            return SpillFile(self.spill_dir, streams, roomy * size)
        return SpillFile(self.spill_dir, streams, pages * size)

    def _moved_to(self, room: _Room) -> _Room:
        for name, old in self.rows.items():
            room.rows[name][: len(old)] = old
        return room

    @torch.inference_mode(False)  # or the pool could change only within that mode
    def _in_memory(self, pages: int) -> _Room:
        slots, streams = pages * self.layout.page_size, self.layout.streams.items()
        rows = {name: _empty(stream, slots, self.devices[name]) for name, stream in streams}
        return self._room_of(rows, pages, None)

    def _room_of(self, rows: dict[str, Tensor], pages: int, file: SpillFile | None) -> _Room:
        size = self.layout.page_size
        paged = {name: each.view(pages, size, *each.shape[1:]) for name, each in rows.items()}
        return _Room(pages, rows, paged, file)


def _empty(stream: Stream, slots: int, device: torch.device) -> Tensor:
    if device.type != "cpu" or not slots:
        return torch.empty(slots, *stream.shape, dtype=stream.dtype, device=device)
    # A mapping costs nothing until it is written, and goes back to the system when dropped.
    memory = mmap.mmap(-1, slots * stream.row_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # a kernel may have none
        memory.madvise(mmap.MADV_HUGEPAGE)
    return rows_over(memory, stream)


@torch.inference_mode(False)
def _first_that_fits(grown: Callable[[int], _Room], sizes: Iterable[int]) -> _Room:
    *larger, least = dict.fromkeys(sizes)
    for pages in larger:
        with suppress(CacheFull, CacheFileError):
            return grown(pages)
    return grown(least)
