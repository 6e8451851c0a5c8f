"""PagedCache: many sequences' rows on one pool of pages."""

import pickle
from array import array
from collections.abc import Iterable, Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.torch_private import is_alias
from npu_ops.cache import drafts, files, pickling
from npu_ops.cache.layout import FilePath, Layout, Streams, as_directory, as_layout, as_path
from npu_ops.cache.page_table import Held, PageTable
from npu_ops.cache.storage import Storage
from npu_ops.cache.undo import UndoLog, assign, atomically
from npu_ops.formats.fp8 import as_indexable

Ranges = Iterable[Sequence[int]]
_MOVE_BYTES = 4 << 20


class CacheUsage(NamedTuple):
    """Bytes of pages that sequences hold; and bytes taken, which includes pages free for reuse."""

    used_bytes: int
    memory_bytes: int
    disk_bytes: int


class PagedCache:
    """Many sequences' rows on one pool of pages. A call that raises changes nothing.

    A sequence is named by an integer of 0 or more, and starts empty.

    Args:
        streams: For each name, the shape and dtype of a token's row. All share one block table.
        page_size: Tokens in a page.
        memory_budget: The most bytes of pages to hold in memory. Past it the pool moves to files
            under `spill_dir`, or else raises `CacheFull`.
        spill_dir: Where to spill. Only a CPU pool can.
        device: Where the pages are.
    """

    def __init__(
        self,
        streams: Streams,
        *,
        page_size: int = 128,
        memory_budget: int | None = None,
        spill_dir: FilePath | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self._layout: Layout = as_layout(streams, page_size)
        devices = dict.fromkeys(self._layout.streams, _as_device(device))
        if memory_budget is not None:
            memory_budget = checks.as_size("memory_budget", memory_budget, 0, 1 << 63)
        _check_can_spill(spill_dir, devices)
        directory = None if spill_dir is None else as_directory("spill_dir", spill_dir)
        self._storage = Storage(self._layout, devices, memory_budget, directory)
        self._table = PageTable(self.page_size)

    @property
    def page_size(self) -> int:
        return self._layout.page_size

    @property
    def device(self) -> torch.device:
        """Where the pages are; if a model spans devices, where its first layer's are."""
        return next(iter(self._storage.devices.values()))

    @property
    def bytes_per_token(self) -> int:
        return self._layout.token_bytes

    @property
    def seqs(self) -> list[int]:
        """The sequences that were started and not freed, in rising order."""
        return sorted(self._table.sequences)

    def usage(self) -> CacheUsage:
        storage, page_bytes = self._storage, self._layout.page_bytes
        used = self._table.pages_in_use * page_bytes
        if storage.spilled:
            return CacheUsage(used, 0, storage.capacity * page_bytes)
        taken = self._table.pages_touched if self.device.type == "cpu" else storage.capacity
        return CacheUsage(used, taken * page_bytes, 0)

    def length(self, seq: int = 0) -> int:
        return self._table.of(as_seq(seq)).length

    def pages(self, name: str) -> Tensor:
        """Return a stream's [pages, page_size, ...] itself, valid until the pool next changes."""
        if not isinstance(name, str) or name not in self._storage.pages:
            checks.refuse("name", "one of " + ", ".join(self._layout.streams), repr(name))
        return self._storage.pages[name]

    def lengths(self, seqs: Iterable[int]) -> Tensor:
        """Return int32 [len(seqs)]."""
        return self._tensor(array("i", [self._table.of(seq).length for seq in _as_seqs(seqs)]))

    def block_table(self, seqs: Iterable[int]) -> Tensor:
        """Return int32 [len(seqs), the most pages that one holds], padded with 0."""
        rows = [self._table.of(seq).pages for seq in _as_seqs(seqs)]
        width, table = max(map(len, rows), default=0), array("i")
        for pages in rows:
            table += pages + array("i", [0]) * (width - len(pages))
        return self._tensor(table).view(len(rows), width)

    def append(self, rows: Mapping[str, Tensor], seq: int = 0) -> None:
        """Add tokens: `rows` has [n, ...] for every stream."""
        seq, count = as_seq(seq), self._count_rows(rows)
        # Rows that come from the pool itself could be overwritten on the way.
        own = self._storage.rows
        rows = {name: x.clone() if is_alias(x, own[name]) else x for name, x in rows.items()}
        atomically(self._append, seq, count, rows, "rows")

    def extend(self, n: int, seq: int = 0) -> Tensor:
        """Add `n` tokens for the caller to fill, and return their int64 slots.

        Slot s is row `s % page_size` of page `s // page_size`.
        """
        return atomically(self._extend, as_seq(seq), checks.as_size("n", n))

    def read(self, seq: int = 0) -> dict[str, Tensor]:
        """Return a copy of each stream's rows, as [length, ...]."""
        return self._read(as_seq(seq), 0, self.length(seq), self._layout.streams)

    def rollback(self, remove: int, reserve: Ranges = (), seq: int = 0) -> None:
        """Drop the last `remove` tokens, except for the ranges in `reserve`, which close up.

        Each range is (begin, size), counted from the first dropped token. They must be in rising
        order, not empty, and must not overlap. Rows move unchanged: keys are not rotated again.
        """
        seq, length = as_seq(seq), self.length(seq)
        start = end = length - checks.as_size("remove", remove, 0, length)
        moves = []
        for begin, size in _as_ranges(reserve, length - start):
            if start + begin != end:
                moves.append((start + begin, end, size))
            end += size
        atomically(self._rollback, seq, moves, end)

    def fork(self, seq: int = 0) -> int:
        """Return a new sequence with the same tokens. A page is copied when either writes to it."""
        return atomically(self._table.fork, as_seq(seq))

    def free(self, seq: int) -> None:
        """Drop a sequence. The pool keeps its pages for others."""
        atomically(self._table.free, as_seq(seq))

    def clear(self) -> None:
        """Drop every sequence, and give back all memory and disk."""
        atomically(self._clear)

    def save(self, path: FilePath) -> None:
        """Write every sequence to one file, which replaces `path` only once it is whole.

        Raises:
            CacheFileError: If it cannot be written.
        """
        path = as_path("path", path)
        drafts.remove_abandoned(path.parent, files.SAVE_PREFIX)
        sequences = {seq: self._table.written(seq) for seq in self._table.sequences}
        files.write(path, self._layout, sequences, self._storage.rows)

    @classmethod
    def load(
        cls,
        path: FilePath,
        *,
        memory_budget: int | None = None,
        spill_dir: FilePath | None = None,
        device: torch.device | str = "cpu",
    ) -> "PagedCache":
        """Return a saved pool.

        Raises:
            CacheFileError: If the file is missing, damaged, foreign or from a newer format.
        """
        with files.opened(as_path("path", path)) as saved:
            streams, size, contents = saved.layout
            pool = cls(
                streams,
                page_size=size,
                memory_budget=memory_budget,
                spill_dir=spill_dir,
                device=device,
            )
            pool._describe(contents)
            pool._storage.reserve([], saved.pages)
            for page in saved.pieces:
                for name, rows in saved.read(page).items():
                    pool._storage.rows[name][page * size : page * size + len(rows)] = rows
            for seq, (length, pages) in saved.sequences.items():
                pool._table.put([], seq, Held(length, array("i", pages)))
        return pool

    def __getstate__(self) -> pickling.PoolState:
        return pickling.portable(pickling.state_of(self._layout, self._table, self._storage))

    def __setstate__(self, state: pickling.PoolState | dict[str, Any]) -> None:
        state = pickling.from_attributes(state) if isinstance(state, dict) else state
        self._layout, self._table = state.layout, state.table
        self._storage = pickling.storage_from(state)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedCache":
        """Copy straight to the new pool, which keeps a spilled one within its budget."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(pickling.state_of(self._layout, self._table, self._storage))
        return twin

    # The rest is shared with the package's other caches, and takes checked arguments.

    def _describe(self, contents: dict[str, Any] | None) -> None:
        self._layout = self._layout._replace(contents=contents)

    def _place(self, devices: Mapping[str, torch.device]) -> None:
        """Give each stream of an empty pool its own device."""
        old, devices = self._storage, {name: _as_device(x) for name, x in devices.items()}
        _check_can_spill(old.spill_dir, devices)
        self._storage = Storage(self._layout, devices, old.memory_budget, old.spill_dir)

    def _append(
        self, log: UndoLog, seq: int, count: int, rows: Mapping[str, Tensor], name: str
    ) -> None:
        first = self._table.of(seq).length
        if self._table.has_room(seq, first + count) and first + count <= checks.MAX_KEYS:
            self._storage.reserve(log, 0)  # most decode steps need no page
        else:
            self._claim_next(log, seq, count, name)
        self._write(seq, first, count, rows)
        self._table.set_length(log, seq, first + count)

    def _extend(self, log: UndoLog, seq: int, count: int) -> Tensor:
        first = self._claim_next(log, seq, count, "n")
        self._table.set_length(log, seq, first + count)
        runs = list(self._table.runs(seq, first, first + count)) or [slice(0, 0)]
        return torch.cat([torch.arange(run.start, run.stop, device=self.device) for run in runs])

    def _rollback(
        self, log: UndoLog, seq: int, moves: list[tuple[int, int, int]], end: int
    ) -> None:
        if moves:
            first = moves[0][1]
            self._claim(log, seq, first, end)
            self._back_up(log, seq, first, end - first)
        step = max(1, _MOVE_BYTES // self.bytes_per_token)
        for source, target, size in moves:
            for done in range(0, size, step):
                count = min(step, size - done)
                rows = self._read(seq, source + done, source + done + count, self._layout.streams)
                self._write(seq, target + done, count, rows)
        self._table.set_length(log, seq, end)

    def _back_up(self, log: UndoLog, seq: int, first: int, size: int) -> None:
        """Keep rows that are about to be overwritten; on disk, if they are many and it may."""
        streams, storage = self._layout.streams, self._storage
        if storage.spill_dir is None or size * self.bytes_per_token <= _MOVE_BYTES:
            saved = self._read(seq, first, first + size, streams)
        else:
            scratch = Storage(self._layout, storage.devices, 0, storage.spill_dir)
            scratch.reserve([], -(-size // self.page_size))
            saved = {name: rows[:size] for name, rows in scratch.rows.items()}
            runs = list(self._table.runs(seq, first, first + size))
            for name, rows in saved.items():
                torch.cat(
                    [as_indexable(storage.rows[name])[run] for run in runs], out=as_indexable(rows)
                )
        log.append(lambda: self._write(seq, first, size, saved))

    def _clear(self, log: UndoLog) -> None:
        assign(log, self, "_table", PageTable(self.page_size))
        self._storage.clear(log)

    def _claim_next(self, log: UndoLog, seq: int, count: int, name: str) -> int:
        """Make room for more tokens, unseen until the length is set, and return the first."""
        first = self._table.of(seq).length
        checks.check_size(name, count, 0, checks.MAX_KEYS - first, "more tokens")
        self._claim(log, seq, first, first + count)
        return first

    def _claim(self, log: UndoLog, seq: int, first: int, end: int) -> None:
        self._storage.reserve(log, self._table.capacity_to_claim(seq, first, end))
        for shared, own in self._table.claim(log, seq, first, end):
            for pages in self._storage.pages.values():
                pages[own] = pages[shared]

    def _write(self, seq: int, first: int, count: int, rows: Mapping[str, Tensor]) -> None:
        runs = list(self._table.runs(seq, first, first + count))
        for name, given in rows.items():
            stored, given = (
                self._storage.rows[name],
                given.detach(),
            )
            parts = (
                given.split([run.stop - run.start for run in runs]) if len(runs) > 1 else [given]
            )
            for run, part in zip(runs, parts, strict=False):
                stored[run] = part

    def _read(self, seq: int, first: int, end: int, names: Iterable[str]) -> dict[str, Tensor]:
        runs, rows = list(self._table.runs(seq, first, end)) or [slice(0, 0)], self._storage.rows
        # As bytes, since not every device can join fp8.
        return {
            name: torch.cat([as_indexable(rows[name])[run] for run in runs]).view(rows[name].dtype)
            for name in names
        }

    def _count_rows(self, rows: Mapping[str, Tensor]) -> int:
        streams = self._layout.streams
        if not isinstance(rows, Mapping) or rows.keys() != streams.keys():
            got = list(rows) if isinstance(rows, Mapping) else checks.shown(rows)
            checks.refuse("rows", f"a dict with the keys {list(streams)}", got)
        count = None
        for name, (shape, dtype) in streams.items():
            label = f"rows[{name!r}]"
            given = checks.as_tensor(label, rows[name])
            if count is None:
                checks.check_rank(label, given, 1 + len(shape), f"[n, *{list(shape)}]")
                count = len(given)
            checks.check_tensor(
                label, given, (count, *shape), (dtype,), self._storage.devices[name]
            )
        return count or 0

    def _tensor(self, numbers: "array[int]") -> Tensor:
        if not numbers:
            return torch.empty(0, dtype=torch.int32, device=self.device)
        on_host = torch.frombuffer(numbers, dtype=torch.int32)
        if self.device.type == "npu":  # there a copy from pageable memory waits for the stream
            on_host = on_host.pin_memory()
        return on_host.to(self.device, copy=True, non_blocking=True)


# torch would send tensors as shared memory, which takes a descriptor each and needs a live sender.
ForkingPickler.register(PagedCache, lambda pool: (pickle.loads, (pickle.dumps(pool),)))


def _check_can_spill(spill_dir: FilePath | None, devices: Mapping[str, torch.device]) -> None:
    for device in devices.values():
        if spill_dir is not None and device.type != "cpu":
            checks.refuse("spill_dir", f"None for a pool on {device}", spill_dir)


def as_seq(seq: object) -> int:
    return checks.as_size("seq", seq, 0, files.MAX_SEQ)


def _as_seqs(seqs: Iterable[int]) -> list[int]:
    if not isinstance(seqs, Iterable) or getattr(seqs, "ndim", 1) != 1:
        checks.refuse("seqs", "a list of sequences' numbers", checks.shown(seqs))
    return [as_seq(seq) for seq in seqs]


def _as_ranges(reserve: Ranges, removed: int) -> list[tuple[int, int]]:
    try:
        pairs = [(begin, size) for begin, size in reserve]
    except (TypeError, ValueError):
        checks.refuse("reserve", "pairs of (begin, size)", checks.shown(reserve))
    ranges, end = [], 0
    for place, pair in enumerate(pairs):
        begin, size = (checks.as_integer(f"reserve[{place}]", each) for each in pair)
        if begin < end or size < 1 or begin + size > removed:
            expected = f"(begin, size) of one or more tokens within [{end}, {removed})"
            checks.refuse(f"reserve[{place}]", expected, (begin, size))
        ranges.append((begin, size))
        end = begin + size
    return ranges


def _as_device(device: torch.device | str) -> torch.device:
    try:
        return torch.empty(0, device=torch.device(device)).device  # with its index, as tensors say
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        checks.refuse("device", "a device that torch can use", f"{device!r} ({error})")
