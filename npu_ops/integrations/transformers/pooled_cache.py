"""A transformers Cache whose layers share one pool. Row b of the batch is sequence b."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from npu_ops._core import checks
from npu_ops.cache import PagedCache
from npu_ops.cache.undo import UndoLog, assign, atomically

T = TypeVar("T")


class _Steps:
    """A forward pass claims its slots in its first layer, and each layer then fills its streams.

    The sequences grow only after the last layer, so the pool never shows an unwritten row.
    """

    _span = 0, 0, 0  # of the pass under way: its rows, its first token, and its tokens

    def __init__(self, pool: PagedCache, layers: int) -> None:
        self.pool, self._layers = pool, layers
        self._waiting: set[int] = set()  # the layers that have yet to fill the newest tokens

    @property
    def rows(self) -> int:
        return len(self.pool.seqs) if self.length(0) else 0

    @property
    def under_way(self) -> bool:
        return bool(self._waiting)

    @property
    def seen(self) -> int:
        """The tokens of all finished passes, as transformers counts them."""
        return self.pool.length()

    def length(self, layer: int) -> int:
        has_filled = self.under_way and layer not in self._waiting
        return self.seen + (self._span[2] if has_filled else 0)

    def fill(self, layer: int, rows: int, tokens: int, write: Callable[[int], T]) -> T:
        """Return `write(position of the first new token)`. An error takes the whole pass back."""
        try:
            return atomically(lambda log: self._fill(log, layer, rows, tokens, write))
        except BaseException:
            atomically(self.abandon)
            raise

    def abandon(self, log: UndoLog) -> None:
        if self.under_way:
            assign(log, self, "_waiting", set())
            self.shorten(log, checks.MAX_KEYS)

    def shorten(self, log: UndoLog, length: int) -> None:
        for seq in self.pool.seqs:
            self.pool._check_reach("tokens_to_remove", seq, length)
            self.pool._set_length(log, seq, min(length, self.pool.length(seq)))

    def _fill(
        self, log: UndoLog, layer: int, rows: int, tokens: int, write: Callable[[int], T]
    ) -> T:
        first = self.seen
        if not self.under_way:
            self._begin(log, rows, first, tokens)
        elif layer not in self._waiting or (rows, first, tokens) != self._span:
            got = "one whose last pass stopped part way. That pass is now undone: call again"
            checks.refuse("cache", "one that each layer fills once a pass", got)
        result = write(first)
        assign(log, self, "_waiting", self._waiting - {layer})
        if not self.under_way:
            self._finish(log)
            self.pool._shrink(log)
        return result

    def _finish(self, log: UndoLog) -> None:
        rows, first, tokens = self._span
        for seq in range(rows):
            self.pool._set_length(log, seq, first + tokens)

    def _begin(self, log: UndoLog, rows: int, first: int, tokens: int) -> None:
        pool = self.pool
        held = {seq: pool.length(seq) for seq in pool.seqs if pool.length(seq)}
        if held and held != dict.fromkeys(range(rows), first):
            expected = f"sequences 0 to {rows - 1} of equal length, like the batch"
            checks.refuse("cache", expected, f"the lengths {held}")
        for seq in pool.seqs:
            if seq >= rows:
                pool._free(log, seq)
        for seq in range(rows):
            pool._claim_next(log, seq, tokens, "input_ids", whole_window=True)
        self._span = rows, first, tokens
        assign(log, self, "_waiting", set(range(self._layers)))


class _Layer(CacheLayerMixin):
    """Answers transformers' questions about a layer. The cache itself does the work."""

    is_sliding = False
    is_croppable = True
    supports_early_init = False

    def __init__(self, steps: _Steps, index: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._steps, self._index = steps, index

    def get_seq_length(self) -> int:
        return self._steps.length(self._index)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """The pool is ready from the start."""

    def update(self, *arguments: Any, **options: Any) -> tuple[Tensor, Tensor]:
        raise NotImplementedError("call the cache's own update, with the layer's index")


class PooledCache(Cache):
    def __init__(self, pool: PagedCache, layers: int) -> None:
        self._steps = _Steps(pool, layers)
        super().__init__(layers=[_Layer(self._steps, index) for index in range(layers)])

    @property
    def pool(self) -> PagedCache:
        return self._steps.pool

    @property
    def batch_size(self) -> int:
        return self._steps.rows or -1

    @property
    def is_initialized(self) -> bool:
        return self._steps.rows > 0

    def reset(self) -> None:
        atomically(self._reset)

    def crop(self, tokens_to_remove: int) -> None:
        """Drop that many tokens, given as a negative number as transformers does."""
        count = checks.as_integer("tokens_to_remove", tokens_to_remove)
        if count > 0:
            checks.refuse("tokens_to_remove", "0 or a negative number", count)
        atomically(self._shorten, max(0, self._steps.seen + count))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        repeats = checks.as_size("repeats", repeats)
        atomically(self._select, [row for row in range(self._steps.rows) for _ in range(repeats)])

    def batch_select_indices(self, indices: Tensor) -> None:
        if rows := self._steps.rows:
            atomically(self._select, torch.arange(rows)[torch.as_tensor(indices).cpu()].tolist())

    def _reset(self, log: UndoLog) -> None:
        self._steps.abandon(log)
        self.pool._clear(log)

    def _shorten(self, log: UndoLog, length: int) -> None:
        self._steps.abandon(log)
        self._steps.shorten(log, length)

    def _select(self, log: UndoLog, rows: list[int]) -> None:
        """Beams share their pages, so nothing is copied."""
        self._steps.abandon(log)
        self.pool._rearrange(log, rows)
