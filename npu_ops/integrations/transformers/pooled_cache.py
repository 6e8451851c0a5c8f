"""A transformers Cache whose layers share one pool. Row b of the batch is sequence b."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin

from npu_ops import checks
from npu_ops.cache import PagedCache


class _Steps:
    """A forward pass takes its slots in its first layer. Each layer then fills its streams."""

    def __init__(self, pool: PagedCache, layers: int) -> None:
        self.pool, self._layers = pool, layers
        self._waiting: set[int] = set()  # the layers that have yet to fill the newest tokens
        self._newest = 0

    @property
    def rows(self) -> int:
        return len(self.pool.seqs) if self.pool.length() else 0

    @property
    def under_way(self) -> bool:
        return bool(self._waiting)

    def length(self, layer: int) -> int:
        return self.pool.length() - (self._newest if layer in self._waiting else 0)

    @contextmanager
    def filling(self, layer: int, rows: int, tokens: int) -> Iterator[int]:
        """Yield the position of the first new token. An error takes the whole step back."""
        try:
            if not self.under_way:
                self._begin(rows, tokens)
            elif layer not in self._waiting or (rows, tokens) != (self.rows or rows, self._newest):
                got = "one whose last pass stopped part way. That pass is now undone: call again"
                checks.refuse("cache", "one that each layer fills once a pass", got)
            yield self.length(layer)
        except BaseException:
            self.undo()
            raise
        self._waiting.discard(layer)

    def undo(self) -> None:
        if self._waiting:
            self.shorten(self.pool.length() - self._newest)
        self._waiting.clear()

    def shorten(self, length: int) -> None:
        for seq in self.pool.seqs:
            self.pool.rollback(max(0, self.pool.length(seq) - length), seq=seq)

    def _begin(self, rows: int, tokens: int) -> None:
        pool, length = self.pool, self.pool.length()
        held = {seq: pool.length(seq) for seq in pool.seqs if pool.length(seq)}
        if held and held != dict.fromkeys(range(rows), length):
            expected = f"sequences 0 to {rows - 1} of equal length, like the batch"
            checks.refuse("cache", expected, f"the lengths {held}")
        for seq in pool.seqs[rows:]:
            pool.free(seq)
        try:
            for seq in range(rows):
                pool._lengthen(seq, tokens, "input_ids")
        except BaseException:
            self.shorten(length)
            raise
        self._waiting, self._newest = set(range(self._layers)), tokens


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
        self._steps.undo()
        self.pool.clear()

    def crop(self, tokens_to_remove: int) -> None:
        """Drop that many tokens, given as a negative number as transformers does."""
        count = checks.as_integer("tokens_to_remove", tokens_to_remove)
        if count > 0:
            checks.refuse("tokens_to_remove", "0 or a negative number", count)
        self._steps.undo()
        self._steps.shorten(max(0, self.pool.length() + count))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._select([row for row in range(self._steps.rows) for _ in range(repeats)])

    def batch_select_indices(self, indices: Tensor) -> None:
        if rows := self._steps.rows:
            self._select(torch.arange(rows)[torch.as_tensor(indices).cpu()].tolist())

    def _select(self, rows: list[int]) -> None:
        """Beams share their pages, so nothing is copied."""
        self._steps.undo()
        self.pool._table.rearrange(rows)
