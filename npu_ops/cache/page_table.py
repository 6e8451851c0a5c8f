"""Which pages each sequence holds. This is bookkeeping only: nothing here touches a row."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from heapq import heappop, heappush
from itertools import takewhile

from npu_ops.cache.undo import UndoLog, assign


@dataclass
class Held:
    """One sequence."""

    length: int = 0
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    claimed: int = 0  # while new rows are being written, where they end
    dropped: int = 0  # its first entries, which have slid out of a window
    floor: int = 0  # the least length that it can roll back to


class PageTable:
    """A slot is a row's place among all pages, laid end to end.

    The first `spare` pages are never used. An entry with no page holds `spare - 1`.
    """

    spare = 0  # for old pickles

    def __init__(self, page_size: int, spare: int = 0) -> None:
        self.page_size, self.spare = page_size, spare
        self.sequences: dict[int, Held] = {}
        self._holders = [1] * spare  # how many sequences hold each page
        self._free: list[int] = []  # a heap, so that a sequence's pages tend to be consecutive
        self._next_seq = 1

    @property
    def pages_touched(self) -> int:
        return len(self._holders)

    @property
    def pages_in_use(self) -> int:
        """With the spare ones."""
        return len(self._holders) - len(self._free)

    def of(self, seq: int) -> Held:
        return self.sequences.get(seq) or Held()

    def kept(self, held: Held, first_entry: int = 0) -> Sequence[int]:
        """Return the pages of a sequence's entries from this one on."""
        pages = held.pages[max(first_entry, held.dropped) :]
        has_holes = min(pages, default=self.spare) < self.spare
        return [page for page in pages if page >= self.spare] if has_holes else pages

    def holes(self, count: int) -> "array[int]":
        return array("i", [self.spare - 1]) * count

    def written(self, seq: int) -> Held:
        """Return a copy of `seq`'s entry, without any pages beyond its length."""
        held = self.of(seq)
        return replace(held, pages=held.pages[: self._entries(0, held.length).stop], claimed=0)

    def copy(self) -> "PageTable":
        twin = PageTable(self.page_size, self.spare)
        twin.sequences = {seq: replace(x, pages=x.pages[:]) for seq, x in self.sequences.items()}
        twin._recount(self.pages_touched, self._next_seq)
        return twin

    def compacted(self) -> tuple["PageTable", list[int]]:
        """Return a copy that has no free pages, and the present numbers of its pages."""
        twin, old = self.copy(), [page for page, holders in enumerate(self._holders) if holders]
        new = {page: number for number, page in enumerate(old)}
        for held in twin.sequences.values():
            pages = held.pages[held.dropped :]
            held.pages[held.dropped :] = array("i", [new.get(page, page) for page in pages])
        twin._recount(len(old), self._next_seq)
        return twin, old

    def capacity_to_claim(self, seq: int, first: int, end: int, wanted: int = 0) -> int:
        """Return how many pages the pool must have for `claim`."""
        pages, entries = self.of(seq).pages, self._entries(first, end)
        shared = sum([self._holders[page] > 1 for page in pages[entries.start : entries.stop]])
        new = entries.stop - max(len(pages), wanted // self.page_size)
        return self.pages_in_use + shared + max(0, new)

    def has_room(self, seq: int, end: int) -> bool:
        """Whether tokens from `seq`'s length to `end` fit on a last page that is its own."""
        held, size = self.of(seq), self.page_size
        on_last_page = (
            max(len(held.pages) - 1, 0) * size < held.length <= end <= len(held.pages) * size
        )
        return on_last_page and self._holders[held.pages[-1]] == 1

    def claim(
        self, log: UndoLog, seq: int, first: int, end: int, wanted: int = 0
    ) -> list[tuple[int, int]]:
        """Give `seq` its own pages for rows [first, end). Return the (old, new) pages to copy.

        It gets no new page that ends before the row `wanted`.
        """
        if seq not in self.sequences:
            self.put(log, seq, Held())
        held = self._changing(log, seq, first // self.page_size)
        assign(log, held, "claimed", end)
        pages, copies = held.pages, []
        entries = self._entries(first, end)
        for entry in range(entries.start, min(entries.stop, len(pages))):
            if self._holders[shared := pages[entry]] > 1:
                self._holders[shared] -= 1
                pages[entry] = self._take()
                copies.append((shared, pages[entry]))
        pages += self.holes(wanted // self.page_size - len(pages))
        while len(pages) < entries.stop:
            pages.append(self._take())
        return copies

    def set_length(self, log: UndoLog, seq: int, length: int) -> None:
        """Make the first `length` rows visible, and give up any pages beyond them."""
        held, kept = self.of(seq), -(-length // self.page_size)
        if kept < len(held.pages):
            self._release(self.kept(self._changing(log, seq, kept), kept))
            del held.pages[kept:]
            assign(log, held, "dropped", min(kept, held.dropped))
        assign(log, held, "claimed", 0)
        assign(log, held, "length", length)

    def drop_before(self, log: UndoLog, seq: int, row: int) -> None:
        """Give up the pages that end before this row."""
        held, end = self.of(seq), row // self.page_size
        if (start := held.dropped) < end:
            pages = self._changing(log, seq, start).pages
            self._release([page for page in pages[start:end] if page >= self.spare])
            pages[start:end] = self.holes(end - start)
            assign(log, held, "dropped", end)

    def put(self, log: UndoLog, seq: int, held: Held) -> None:
        """Make `seq` a holder of these pages, which are in use or the next untouched ones."""
        self._changing(log, seq)
        pages = self.kept(held)
        self._holders += [0] * (max(pages, default=-1) + 1 - len(self._holders))
        for page in pages:
            self._holders[page] += 1
        self._release(self.kept(self.of(seq)))
        self._next_seq = max(self._next_seq, seq + 1)
        self.sequences[seq] = held

    def fork(self, log: UndoLog, seq: int) -> int:
        child = max(self._next_seq, seq + 1)
        self.put(log, child, self.written(seq))
        return child

    def rearrange(self, log: UndoLog, sources: Sequence[int]) -> None:
        """Make sequence i a fork of what `sources[i]` was, and drop all others."""
        chosen, dropped = [self.written(seq) for seq in sources], self.sequences
        self._log_counts(log)
        assign(log, self, "sequences", {})
        for seq, held in enumerate(chosen):
            self.put(log, seq, held)
        for held in dropped.values():
            self._release(self.kept(held))

    def free(self, log: UndoLog, seq: int) -> None:
        self._release(self.kept(self._changing(log, seq)))
        self.sequences.pop(seq, None)

    def runs(self, seq: int, first: int, end: int) -> Iterator[slice]:
        """Yield the slots of rows [first, end), in as few slices as can be.

        An entry with no page gets a slice of its own, which lies below every usable slot.
        """
        pages, size, start = self.of(seq).pages, self.page_size, first
        for entry in self._entries(first, end):
            stop = min(end, (entry + 1) * size)
            if stop == end or pages[entry + 1] != pages[entry] + 1 or pages[entry] < self.spare:
                shift = (pages[entry] - entry) * size
                yield slice(start + shift, stop + shift)
                start = stop

    def _entries(self, first: int, end: int) -> range:
        return (
            range(first // self.page_size, -(-end // self.page_size)) if first < end else range(0)
        )

    def _take(self) -> int:
        if not self._free:
            self._holders.append(1)
            return len(self._holders) - 1
        page = heappop(self._free)
        self._holders[page] = 1
        return page

    def _release(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                heappush(self._free, page)

    def _changing(self, log: UndoLog, seq: int, first_entry: int | None = None) -> Held:
        """Return `seq`'s entry, which may now be replaced, or edited from `first_entry` on."""
        sequences, held = self.sequences, self.of(seq)
        existed, start = seq in sequences, len(held.pages) if first_entry is None else first_entry
        tail = held.pages[start:]

        def restore() -> None:
            held.pages[start:] = tail
            sequences[seq] = held
            if not existed:
                del sequences[seq]

        self._log_counts(log)
        log.append(restore)
        return held

    def _log_counts(self, log: UndoLog) -> None:
        """The counts follow from the sequences, so one recount as the last step restores them."""
        last_steps = takewhile(lambda step: isinstance(step, partial), log)
        if all(getattr(step, "func", None) != self._recount for step in last_steps):
            log.insert(0, partial(self._recount, self.pages_touched, self._next_seq))

    def _recount(self, pages_touched: int, next_seq: int) -> None:
        self._holders = [1] * self.spare + [0] * (pages_touched - self.spare)
        self._next_seq = next_seq
        for held in self.sequences.values():
            for page in self.kept(held):
                self._holders[page] += 1
        self._free = [page for page, holders in enumerate(self._holders) if not holders]
