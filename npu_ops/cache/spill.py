"""The one mapped file that holds all the streams of a spilled pool."""

import itertools
import mmap
import os
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from npu_ops.cache.layout import Stream


class SpillFile:
    """Each stream has a region with room for `most_slots`, which is a hole until it is allocated.

    So the streams grow without moving, on two descriptors. The file is readable by its owner alone,
    and nameless, so that it goes when the process does.
    """

    def __init__(self, directory: Path, streams: Mapping[str, Stream], most_slots: int) -> None:
        self.most_slots, self.process, self._streams = most_slots, os.getpid(), streams
        sizes = (_whole_pages(most_slots * stream.row_bytes) for stream in streams.values())
        *self._starts, size = itertools.accumulate(sizes, initial=0)
        with tempfile.TemporaryFile(dir=directory) as file:
            file.truncate(size)
            self._memory = mmap.mmap(file.fileno(), size)
            self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)

    def allocate(self, first_slot: int, slots: int) -> dict[str, Tensor]:
        """Take the blocks from `first_slot` on, and return each stream as [slots, ...]."""
        rows = {}
        for start, (name, stream) in zip(self._starts, self._streams.items(), strict=True):
            old, new = first_slot * stream.row_bytes, slots * stream.row_bytes
            # Writing to a hole on a full disk would be a bus fault.
            os.posix_fallocate(self._descriptor, start + old, new - old)
            rows[name] = rows_over(memoryview(self._memory)[start : start + new], stream)
        return rows

    def release(self, first_slot: int) -> None:
        """Give back the blocks from `first_slot` on."""
        for start, stream in zip(self._starts, self._streams.values(), strict=True):
            kept = _whole_pages(first_slot * stream.row_bytes)
            rest = _whole_pages(self.most_slots * stream.row_bytes) - kept
            with suppress(OSError):  # not every file system can
                if rest:
                    self._memory.madvise(mmap.MADV_REMOVE, start + kept, rest)


def rows_over(memory: mmap.mmap | memoryview, stream: Stream) -> Tensor:
    return torch.frombuffer(memory, dtype=stream.dtype).view(-1, *stream.shape)


def _whole_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
