"""Which pages each sequence holds. This is bookkeeping only: nothing here touches a row."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from heapq import heappop, heappush

from npu_ops.cache.undo import UndoLog, assign


@dataclass
class Held:
    """One sequence."""

    length: int = 0
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    claimed: int = 0  # while new rows are being written, where they end


class PageTable:
    """A slot is a token's place among all pages, laid end to end."""

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.sequences: dict[int, Held] = {}
        self._holders: list[int] = []  # how many sequences hold each page
        self._free: list[int] = []  # a heap, so that a sequence's pages tend to be consecutive
        self._next_seq = 1

    @property
    def pages_touched(self) -> int:
        return len(self._holders)

    @property
    def pages_in_use(self) -> int:
        return len(self._holders) - len(self._free)

    def of(self, seq: int) -> Held:
        return self.sequences.get(seq) or Held()

    def written(self, seq: int) -> Held:
        """Return a copy of `seq`'s entry, without any pages beyond its length."""
        held = self.of(seq)
        return Held(held.length, held.pages[: self._entries(0, held.length).stop])

    def copy(self) -> "PageTable":
        twin = PageTable(self.page_size)
        twin.sequences = {seq: replace(x, pages=x.pages[:]) for seq, x in self.sequences.items()}
        twin._recount(self.pages_touched, self._next_seq)
        return twin

    def capacity_to_claim(self, seq: int, first: int, end: int) -> int:
        """Return how many pages the pool must have for `claim`."""
        pages, entries = self.of(seq).pages, self._entries(first, end)
        shared = sum([self._holders[page] > 1 for page in pages[entries.start : entries.stop]])
        return self.pages_in_use + shared + max(0, entries.stop - len(pages))

    def has_room(self, seq: int, end: int) -> bool:
        """Whether tokens from `seq`'s length to `end` fit on a last page that is its own."""
        held, size = self.of(seq), self.page_size
        on_last_page = (
            max(len(held.pages) - 1, 0) * size < held.length <= end <= len(held.pages) * size
        )
        return on_last_page and self._holders[held.pages[-1]] == 1

    def claim(self, log: UndoLog, seq: int, first: int, end: int) -> list[tuple[int, int]]:
        """Give `seq` its own pages for tokens [first, end). Return the (old, new) pages to copy."""
        if seq not in self.sequences:
            self.put(log, seq, Held())
        held = self._changing(log, seq, first // self.page_size)
        assign(log, held, "claimed", end)
        pages, copies = held.pages, []
        for entry in self._entries(first, end):
            if entry == len(pages):
                pages.append(self._take())
            elif self._holders[shared := pages[entry]] > 1:
                self._holders[shared] -= 1
                pages[entry] = self._take()
                copies.append((shared, pages[entry]))
        return copies

    def set_length(self, log: UndoLog, seq: int, length: int) -> None:
        """Make the first `length` rows visible, and give up any pages beyond them."""
        held, kept = self.of(seq), -(-length // self.page_size)
        if kept < len(held.pages):
            self._release(self._changing(log, seq, kept).pages[kept:])
            del held.pages[kept:]
        assign(log, held, "claimed", 0)
        assign(log, held, "length", length)

    def put(self, log: UndoLog, seq: int, held: Held) -> None:
        """Make `seq` a holder of these pages, which are in use or the next untouched ones."""
        self._changing(log, seq)
        self._holders += [0] * (max(held.pages, default=-1) + 1 - len(self._holders))
        for page in held.pages:
            self._holders[page] += 1
        self._release(self.of(seq).pages)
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
            self._release(held.pages)

    def free(self, log: UndoLog, seq: int) -> None:
        self._release(self._changing(log, seq).pages)
        self.sequences.pop(seq, None)

    def runs(self, seq: int, first: int, end: int) -> Iterator[slice]:
        """Yield the slots of tokens [first, end), in as few slices as can be."""
        pages, size, start = self.of(seq).pages, self.page_size, first
        for entry in self._entries(first, end):
            stop = min(end, (entry + 1) * size)
            if stop == end or pages[entry + 1] != pages[entry] + 1:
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
        if not log or not isinstance(log[0], partial) or log[0].func != self._recount:
            log.insert(0, partial(self._recount, self.pages_touched, self._next_seq))

    def _recount(self, pages_touched: int, next_seq: int) -> None:
        self._holders, self._next_seq = [0] * pages_touched, next_seq
        for held in self.sequences.values():
            for page in held.pages:
                self._holders[page] += 1
        self._free = [page for page, holders in enumerate(self._holders) if not holders]
