"""The steps that change a pool, which the package's caches compose. Each can be undone."""

from array import array
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.cache.group import Group
from npu_ops.cache.layout import Layout
from npu_ops.cache.page_table import PageTable
from npu_ops.cache.storage import Storage
from npu_ops.cache.undo import UndoLog, assign
from npu_ops.formats.fp8 import as_indexable

_MOVE_BYTES = 4 << 20


class PoolBase:
    """Its methods take arguments that have been checked."""

    @property
    def _table(self) -> PageTable:
        """The plain streams' table, which also holds each sequence's number of tokens."""
        return self._groups[0].table

    @property
    def _storage(self) -> Storage:
        return self._groups[0].storage

    def _start(self, layout: Layout, groups: list[Group], max_rollback: int) -> None:
        self._layout, self._groups, self._max_rollback = layout, groups, max_rollback
        self._group_of = {name: group for group in groups for name in group.layout.streams}
        self._sliding = [group for group in groups if group.kind.slides]

    def _device_of(self, name: str) -> torch.device:
        return self._group_of[name].storage.devices[name]

    def _append(
        self, log: UndoLog, seq: int, count: int, rows: Mapping[str, Tensor], name: str
    ) -> None:
        first = self._claim_next(log, seq, count, name)
        for group in self._groups:
            start, end = group.kind.rows_for(first), group.kind.rows_for(first + count)
            group.write(seq, start, end - start, {x: rows[x] for x in group.layout.streams})
        self._set_length(log, seq, first + count)
        self._shrink(log)

    def _extend(self, log: UndoLog, seq: int, count: int) -> Tensor:
        first, plain = self._claim_next(log, seq, count, "n", whole_window=True), self._groups[0]
        self._set_length(log, seq, first + count, unread_from=first)
        self._shrink(log)
        return self._tensor(plain.slots(seq, first, first + count * bool(plain.layout.streams)))

    def _fork(self, log: UndoLog, seq: int) -> int:
        child = self._table.fork(log, seq)
        for group in self._groups[1:]:
            group.table.put(log, child, group.table.written(seq))
        return child

    def _free(self, log: UndoLog, seq: int) -> None:
        for group in self._groups:
            group.table.free(log, seq)

    def _rearrange(self, log: UndoLog, sources: Sequence[int]) -> None:
        for group in self._groups:
            group.table.rearrange(log, sources)

    def _check_reach(self, name: str, seq: int, length: int) -> None:
        """Refuse a length for which a window or a state no longer has the rows."""
        held = self._table.of(seq)
        if 0 < length < held.floor:
            stream = next(iter(self._sliding[0].layout.streams))
            expected = (
                f"to go back at most {held.length - held.floor} tokens, since the stream "
                f"{stream!r} has dropped older rows (max_rollback is {self._max_rollback})"
            )
            checks.refuse(name, expected, f"{held.length - length} tokens")

    def _rollback(
        self, log: UndoLog, seq: int, moves: list[tuple[int, int, int]], end: int
    ) -> None:
        if moves:
            first = moves[0][1]
            self._groups[0].claim(log, seq, first, end, 0, self._groups)
            self._back_up(log, seq, first, end - first)
        step = max(1, _MOVE_BYTES // self._layout.token_bytes)
        for source, target, size in moves:
            for done in range(0, size, step):
                count = min(step, size - done)
                rows = self._read(seq, source + done, source + done + count, self._layout.streams)
                self._write(seq, target + done, count, rows)
        self._set_length(log, seq, end)

    def _back_up(self, log: UndoLog, seq: int, first: int, size: int) -> None:
        """Keep rows that are about to be overwritten; on disk, if they are many and it may."""
        streams, storage = self._layout.streams, self._storage
        if storage.spill_dir is None or size * self._layout.token_bytes <= _MOVE_BYTES:
            saved = self._read(seq, first, first + size, streams)
        else:
            scratch = Storage(self._layout, storage.devices, 0, storage.spill_dir)
            scratch.reserve([], -(-size // self._layout.page_size))
            saved = {name: rows[:size] for name, rows in scratch.rows.items()}
            runs = list(self._table.runs(seq, first, first + size))
            for name, rows in saved.items():
                torch.cat(
                    [as_indexable(storage.rows[name])[run] for run in runs], out=as_indexable(rows)
                )
        log.append(lambda: self._write(seq, first, size, saved))

    def _clear(self, log: UndoLog) -> None:
        for group in self._groups:
            group.clear(log)

    def _claim_next(
        self, log: UndoLog, seq: int, count: int, name: str, whole_window: bool = False
    ) -> int:
        """Make room for more tokens, unseen until the length is set, and return the first.

        A state gets pages only for the rows that it will keep. So does a window, by default.
        """
        held = self._table.of(seq)
        checks.check_size(name, count, 0, checks.MAX_KEYS - held.length, "more tokens")
        first, end = held.length, held.length + count
        floor = max(held.floor, end - self._max_rollback)
        for group in self._groups:
            kind = group.kind
            wanted = 0 if whole_window and kind.window else kind.first_needed(floor)
            group.claim(log, seq, kind.rows_for(first), kind.rows_for(end), wanted, self._groups)
        return first

    def _set_length(
        self, log: UndoLog, seq: int, length: int, unread_from: int = checks.MAX_KEYS
    ) -> None:
        """Also drop old rows, but for those that the tokens from `unread_from` on have to read."""
        for group in self._groups:
            group.table.set_length(log, seq, group.kind.rows_for(length))
        if self._sliding:
            held = self._table.of(seq)
            floor = max(held.floor, length - self._max_rollback) if length else 0
            assign(log, held, "floor", floor)
            for group in self._sliding:
                group.table.drop_before(log, seq, group.kind.first_needed(min(floor, unread_from)))

    def _shrink(self, log: UndoLog) -> None:
        for group in self._sliding:
            group.shrink(log, self._groups)

    def _write(self, seq: int, first: int, count: int, rows: Mapping[str, Tensor]) -> None:
        """For plain streams, as `_read` is."""
        self._groups[0].write(seq, first, count, rows)

    def _read(self, seq: int, first: int, end: int, names: Iterable[str]) -> dict[str, Tensor]:
        return self._groups[0].read(seq, first, end, names)

    def _tensor(self, numbers: "array[int]", device: torch.device | None = None) -> Tensor:
        dtype = torch.int32 if numbers.itemsize == 4 else torch.int64
        device = device or self._device_of(next(iter(self._layout.streams)))
        if not numbers:
            return torch.empty(0, dtype=dtype, device=device)
        on_host = torch.frombuffer(numbers, dtype=dtype)
        if device.type == "npu":  # there a copy from pageable memory waits for the stream
            on_host = on_host.pin_memory()
        return on_host.to(device, copy=True, non_blocking=True)
