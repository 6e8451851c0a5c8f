"""PagedCache: many sequences' rows on one pool of pages."""

import math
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
from npu_ops.cache.group import Group, groups_of
from npu_ops.cache.layout import FilePath, Streams, as_directory, as_layout, as_path
from npu_ops.cache.pool_base import PoolBase
from npu_ops.cache.undo import atomically

Ranges = Iterable[Sequence[int]]
DEFAULT_ROLLBACK = 128


class CacheUsage(NamedTuple):
    """Bytes of pages that sequences hold; and bytes taken, which includes pages free for reuse."""

    used_bytes: int
    memory_bytes: int
    disk_bytes: int


class PagedCache(PoolBase):
    """Many sequences' rows on one pool of pages. A call that raises changes nothing.

    A sequence is named by an integer of 0 or more, and starts empty.

    Args:
        streams: For each name, the shape and dtype of a token's row. A dict of options may follow.
            `ratio` keeps one row for that many tokens. `window` keeps only that many of the latest
            tokens. `state_groups`, with `ratio`, makes it the state of `compress`, for entries that
            pool 1 or 2 groups of tokens. `format` names a packed format of `packed_views`.
        page_size: Rows in a page. A state's pages have at most 16.
        memory_budget: The most bytes of pages to hold in memory. Past it the pool moves to files
            under `spill_dir`, or else raises `CacheFull`.
        spill_dir: Where to spill. Only a CPU pool can.
        device: Where the pages are.
        max_rollback: With a window or a state, how many tokens a sequence can roll back from the
            greatest length that it has had.
    """

    def __init__(
        self,
        streams: Streams,
        *,
        page_size: int = 128,
        memory_budget: int | None = None,
        spill_dir: FilePath | None = None,
        device: torch.device | str = "cpu",
        max_rollback: int = DEFAULT_ROLLBACK,
    ) -> None:
        layout = as_layout(streams, page_size)
        devices = dict.fromkeys(layout.streams, _as_device(device))
        if memory_budget is not None:
            memory_budget = checks.as_size("memory_budget", memory_budget, 0, 1 << 63)
        max_rollback = checks.as_size("max_rollback", max_rollback, 0, checks.MAX_KEYS)
        _check_can_spill(spill_dir, devices)
        directory = None if spill_dir is None else as_directory("spill_dir", spill_dir)
        self._start(layout, groups_of(layout, devices, memory_budget, directory), max_rollback)

    @property
    def page_size(self) -> int:
        """The rows in a page."""
        return self._layout.page_size

    @property
    def device(self) -> torch.device:
        """Where the pages are; if a model spans devices, where its first layer's are."""
        return self._device_of(next(iter(self._layout.streams)))

    @property
    def bytes_per_token(self) -> int:
        """What a token adds on average. Windows and states add nothing."""
        growing = [group for group in self._groups if not group.kind.slides]
        return math.ceil(sum(group.layout.token_bytes / group.kind.ratio for group in growing))

    @property
    def seqs(self) -> list[int]:
        """The sequences that were started and not freed, in rising order."""
        return sorted(self._table.sequences)

    def usage(self) -> CacheUsage:
        """Return the bytes in use, in memory and on disk."""
        used = memory = disk = 0
        for group in self._groups:
            table, storage, page_bytes = group.table, group.storage, group.layout.page_bytes
            used += (table.pages_in_use - table.spare) * page_bytes
            if storage.spilled:
                disk += storage.capacity * page_bytes
            else:
                touched = table.pages_touched if self.device.type == "cpu" else storage.capacity
                memory += min(touched, storage.capacity) * page_bytes
        return CacheUsage(used, memory, disk)

    def length(self, seq: int = 0) -> int:
        """Return a sequence's number of tokens."""
        return self._table.of(as_seq(seq)).length

    def pages(self, name: str) -> Tensor:
        """Return a stream's [pages, page_size, ...] itself, valid until the pool next changes."""
        return self._group_named(name).storage.pages[name]

    def lengths(self, seqs: Iterable[int]) -> Tensor:
        """Return int32 [len(seqs)]."""
        return self._tensor(array("i", [self._table.of(seq).length for seq in _as_seqs(seqs)]))

    def block_table(self, seqs: Iterable[int], name: str | None = None) -> Tensor:
        """Return int32 [len(seqs), the most pages that one holds], padded with 0.

        A stream with a ratio, a window or a state has a table of its own, so give its `name`. A
        page that is not kept is -1 in a window's table, and 0 in a state's.
        """
        plain, seqs = self._groups[0], _as_seqs(seqs)
        group = plain if name is None and plain.layout.streams else self._group_named(name)
        table = self._tensor(group.block_table(seqs))
        return table.view(len(seqs), len(table) // max(1, len(seqs)))

    def slots(self, name: str, n: int, seq: int = 0) -> Tensor:
        """Return the int64 slots of the rows that a sequence's last `n` tokens have in a stream.

        A row that is not kept has -1. They are valid until the pool next changes.
        """
        group, seq, end = self._group_named(name), as_seq(seq), self.length(seq)
        first, rows_for = end - checks.as_size("n", n, 0, end), group.kind.rows_for
        return self._tensor(group.slots(seq, rows_for(first), rows_for(end)))

    def append(self, rows: Mapping[str, Tensor], seq: int = 0) -> None:
        """Add tokens: `rows` has [n, ...] for every stream.

        A stream with a ratio takes only the rows that these tokens finish.
        """
        seq = as_seq(seq)
        count = self._count_rows(rows, self.length(seq))
        # Rows that come from the pool itself could be overwritten on the way.
        rows = {name: x.clone() if is_alias(x, self.pages(name)) else x for name, x in rows.items()}
        atomically(self._append, seq, count, rows, "rows")

    def extend(self, n: int, seq: int = 0) -> Tensor:
        """Add `n` tokens for the caller to fill, and return their int64 slots.

        Slot s is row `s % page_size` of page `s // page_size`. For a stream with a ratio, a window
        or a state, ask `slots`: if there are only such streams, the result is empty. What these
        tokens need of a window or a state is kept until the sequence next changes.
        """
        return atomically(self._extend, as_seq(seq), checks.as_size("n", n))

    def read(self, seq: int = 0) -> dict[str, Tensor]:
        """Return a copy of each stream's rows, as [length, ...].

        A stream with a ratio gives its finished rows, a window its latest tokens, and a state the
        tokens that the next entry pools.
        """
        seq, length = as_seq(seq), self.length(seq)
        rows: dict[str, Tensor] = {}
        for group in self._groups:
            span = group.kind.first_needed(length), group.kind.rows_for(length)
            rows |= group.read(seq, *span, group.layout.streams)
        return {name: rows[name] for name in self._layout.streams}

    def rollback(self, remove: int, reserve: Ranges = (), seq: int = 0) -> None:
        """Drop the last `remove` tokens, except for the ranges in `reserve`.

        Each range is (begin, size), counted from the first dropped token. They must be in rising
        order, not empty, and must not overlap. Kept tokens move down to fill the gaps, and keys are
        not rotated again. They cannot move if any stream has options.

        Raises:
            ParametersInvalid: If it goes deeper than `max_rollback`, and does not drop every token.
        """
        seq, length = as_seq(seq), self.length(seq)
        start = end = length - checks.as_size("remove", remove, 0, length)
        moves = []
        for begin, size in _as_ranges(reserve, length - start):
            if start + begin != end:
                moves.append((start + begin, end, size))
            end += size
        if moves and (names := self._layout.with_options):
            expected = f"no tokens that must move, since the stream {names[0]!r} has options"
            checks.refuse("reserve", expected, [(x - start, size) for x, _, size in moves])
        self._check_reach("remove", seq, end)
        atomically(self._rollback, seq, moves, end)

    def fork(self, seq: int = 0) -> int:
        """Return a new sequence with the same tokens. A page is copied when either writes to it."""
        return atomically(self._fork, as_seq(seq))

    def free(self, seq: int) -> None:
        """Drop a sequence. The pool keeps its pages for others."""
        atomically(self._free, as_seq(seq))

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
        files.write(path, self._layout, self._groups, self._max_rollback)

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
            pool = cls(
                saved.layout.streams,
                page_size=saved.layout.page_size,
                memory_budget=memory_budget,
                spill_dir=spill_dir,
                device=device,
                max_rollback=saved.max_rollback,
            )
            pool._describe(saved.layout.contents)
            files.fill(pool._groups, saved)
        return pool

    def __getstate__(self) -> pickling.PoolState:
        return pickling.portable(self._state())

    def __setstate__(self, state: pickling.PoolState | dict[str, Any]) -> None:
        state = pickling.from_attributes(state) if isinstance(state, dict) else state
        self._start(state.layout, pickling.groups_from(state), state.max_rollback)

    def __deepcopy__(self, memo: dict[int, Any]) -> "PagedCache":
        """Copy straight to the new pool, which keeps a spilled one within its budget."""
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__setstate__(self._state())
        return twin

    def _state(self) -> pickling.PoolState:
        return pickling.state_of(self._layout, self._groups, self._max_rollback)

    def _describe(self, contents: dict[str, Any] | None) -> None:
        self._layout = self._layout._replace(contents=contents)

    def _place(self, devices: Mapping[str, torch.device]) -> None:
        """Give each stream of an empty pool its own device."""
        old, devices = self._storage, {name: _as_device(x) for name, x in devices.items()}
        _check_can_spill(old.spill_dir, devices)
        groups = groups_of(self._layout, devices, old.memory_budget, old.spill_dir)
        self._start(self._layout, groups, self._max_rollback)

    def _group_named(self, name: object) -> Group:
        if not isinstance(name, str) or name not in self._group_of:
            checks.refuse("name", "one of " + ", ".join(self._layout.streams), repr(name))
        return self._group_of[name]

    def _count_rows(self, rows: Mapping[str, Tensor], first: int) -> int:
        """Return the number of tokens, which the stream with the most rows for a token gives."""
        streams = self._layout.streams
        if not isinstance(rows, Mapping) or rows.keys() != streams.keys():
            got = list(rows) if isinstance(rows, Mapping) else checks.shown(rows)
            checks.refuse("rows", f"a dict with the keys {list(streams)}", got)
        count = None
        for name in sorted(streams, key=lambda name: streams[name].kind.tokens_a_row):
            label, (shape, dtype, kind, _) = f"rows[{name!r}]", streams[name]
            given = checks.as_tensor(label, rows[name])
            if count is None:
                checks.check_rank(label, given, 1 + len(shape), f"[n, *{list(shape)}]")
                count = len(given) * kind.tokens_a_row
            new = kind.rows_for(first + count) - kind.rows_for(first)
            checks.check_tensor(label, given, (new, *shape), (dtype,), self._device_of(name))
        return count or 0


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
