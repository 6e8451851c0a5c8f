"""Which pages each sequence holds. Bookkeeping only: nothing here touches a row, or can fail."""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush


@dataclass
class Held:
    """One sequence."""

    length: int = 0
    pages: "array[int]" = field(default_factory=lambda: array("i"))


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

    def capacity_to_claim(self, seq: int, first: int, end: int) -> int:
        """Return how many pages the pool must have for `claim`."""
        pages, entries = self.of(seq).pages, self._entries(first, end)
        shared = sum(self._holders[page] > 1 for page in pages[entries.start : entries.stop])
        return self.pages_in_use + shared + max(0, entries.stop - len(pages))

    def claim(self, seq: int, first: int, end: int) -> list[tuple[int, int]]:
        """Give `seq` its own pages for tokens [first, end). Return the (old, new) pages to copy."""
        held, copies = self.sequences.get(seq) or self.put(seq, 0, ()), []
        for entry in self._entries(first, end):
            if entry == len(held.pages):
                held.pages.append(self._take())
            elif self._holders[shared := held.pages[entry]] > 1:
                self._holders[shared] -= 1
                held.pages[entry] = self._take()
                copies.append((shared, held.pages[entry]))
        held.length = max(held.length, end)
        return copies

    def truncate(self, seq: int, length: int) -> None:
        held, kept = self.of(seq), -(-length // self.page_size)
        self._release(held.pages[kept:])
        del held.pages[kept:]
        held.length = length

    def put(self, seq: int, length: int, pages: Sequence[int]) -> Held:
        """Make `seq` a holder of these pages, which are in use or the next untouched ones."""
        self._holders += [0] * (max(pages, default=-1) + 1 - len(self._holders))
        for page in pages:
            self._holders[page] += 1
        self.free(seq)
        self._next_seq = max(self._next_seq, seq + 1)
        held = self.sequences[seq] = Held(length, array("i", pages))
        return held

    def fork(self, seq: int) -> int:
        child, parent = max(self._next_seq, seq + 1), self.of(seq)
        self.put(child, parent.length, parent.pages)
        return child

    def rearrange(self, sources: Sequence[int]) -> None:
        """Make sequence i a fork of what `sources[i]` was, and drop all others."""
        chosen, dropped = [self.of(seq) for seq in sources], self.sequences
        self.sequences = {}
        for seq, held in enumerate(chosen):
            self.put(seq, held.length, held.pages)
        for held in dropped.values():
            self._release(held.pages)

    def free(self, seq: int) -> None:
        self._release(self.sequences.pop(seq, Held()).pages)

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
