"""The room under a pool: one tensor for each stream, in memory or in a mapped file."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from npu_ops.cache.layout import Layout, Stream
from npu_ops.errors import CacheFileError, CacheFull


class _SpillFile:
    """Readable by its owner alone, and nameless, so that it goes when the process does."""

    def __init__(self, directory: Path) -> None:
        with tempfile.TemporaryFile(dir=directory) as file:
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def mapped(self, size: int) -> mmap.mmap:
        # Writing to a hole on a full disk would be a bus fault, so every block is taken now.
        os.posix_fallocate(self._descriptor, 0, size)
        return mmap.mmap(self._descriptor, size)

    def shorten(self, size: int) -> None:
        os.ftruncate(self._descriptor, size)


class Storage:
    def __init__(
        self,
        layout: Layout,
        device: torch.device,
        memory_budget: int | None,
        spill_dir: Path | None,
    ) -> None:
        self.layout, self.device = layout, device
        self.memory_budget, self.spill_dir = memory_budget, spill_dir
        self._page_bytes = layout.page_bytes
        self.clear()

    @property
    def spilled(self) -> bool:
        return bool(self._files)

    @torch.inference_mode(False)  # or the pool could change only within that mode
    def clear(self) -> None:
        self._files: dict[str, _SpillFile] = {}
        self.capacity = 0  # in pages
        # For each stream, [slots, ...]; and the same as [pages, page_size, ...].
        self.rows = {name: self._empty(stream, 0) for name, stream in self.layout.streams.items()}
        self.pages = self._paged(self.rows, 0)

    def reserve(self, pages: int) -> None:
        """Have at least this many pages, or raise with nothing changed."""
        if pages <= self.capacity:
            return
        budget = self.memory_budget
        if budget is None or pages * self._page_bytes <= budget:
            roomy = max(pages, 2 * self.capacity)
            # Never stop above half of the budget: the next move would hold more than all of it.
            if budget is not None and 2 * roomy * self._page_bytes > budget:
                roomy = budget // self._page_bytes
            _first_that_fits(self._grow_in_memory, roomy, pages)
        elif self.spill_dir is not None:
            _first_that_fits(self._grow_on_disk, max(pages, self.capacity * 5 // 4), pages)
        else:
            raise CacheFull(
                f"the cache needs {pages * self._page_bytes} bytes, its memory_budget is {budget}, "
                "and it has no spill_dir"
            )

    def _grow_in_memory(self, pages: int) -> None:
        try:
            rows = {
                name: self._empty(stream, pages) for name, stream in self.layout.streams.items()
            }
        except (OSError, torch.OutOfMemoryError) as error:
            size = pages * self._page_bytes
            raise CacheFull(
                f"no room for a cache of {size} bytes on {self.device}: {error}"
            ) from None
        self._move_to(rows, pages, copy=True)

    def _grow_on_disk(self, pages: int) -> None:
        assert self.spill_dir is not None
        streams, size = self.layout.streams, self.layout.page_size
        files = self._files
        try:
            files = files or {name: _SpillFile(self.spill_dir) for name in streams}
            rows = {
                name: _over(files[name].mapped(pages * size * stream.row_bytes), stream)
                for name, stream in streams.items()
            }
        except OSError as error:
            for name, file in files.items():  # new ones too: the traceback keeps them open
                file.shorten(self.rows[name].nbytes if self.spilled else 0)
            cause = f"cannot spill {pages * self._page_bytes} bytes ({error.strerror})"
            raise CacheFileError(error.errno, cause, str(self.spill_dir)) from None
        self._move_to(rows, pages, copy=not self.spilled)
        self._files = files

    def _move_to(self, rows: dict[str, Tensor], pages: int, copy: bool) -> None:
        if copy:
            for name, old in self.rows.items():
                rows[name][: len(old)] = old
        self.rows, self.pages, self.capacity = rows, self._paged(rows, pages), pages

    def _paged(self, rows: dict[str, Tensor], pages: int) -> dict[str, Tensor]:
        size = self.layout.page_size
        return {name: each.view(pages, size, *each.shape[1:]) for name, each in rows.items()}

    def _empty(self, stream: Stream, pages: int) -> Tensor:
        slots = pages * self.layout.page_size
        if self.device.type != "cpu" or not slots:
            return torch.empty(slots, *stream.shape, dtype=stream.dtype, device=self.device)
        # A mapping costs nothing until it is written, and goes back to the system when dropped.
        memory = mmap.mmap(-1, slots * stream.row_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):  # a kernel may have none
            memory.madvise(mmap.MADV_HUGEPAGE)
        return _over(memory, stream)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Storage":
        twin = Storage(self.layout, self.device, self.memory_budget, self.spill_dir)
        twin.reserve(self.capacity)
        for name, rows in self.rows.items():
            twin.rows[name][: len(rows)] = rows
        return twin


def _over(memory: mmap.mmap, stream: Stream) -> Tensor:
    return torch.frombuffer(memory, dtype=stream.dtype).view(-1, *stream.shape)


@torch.inference_mode(False)
def _first_that_fits(grow: Callable[[int], None], roomy: int, needed: int) -> None:
    try:
        grow(roomy)
    except (CacheFull, CacheFileError):
        if roomy == needed:
            raise
        grow(needed)
