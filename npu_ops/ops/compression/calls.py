"""The compressor's call, as every back end receives it."""

from typing import NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.batch import Batch, Placement
from npu_ops.ops.kv_cache.calls import StoredRows

COMPRESS_OPTIONS = frozenset({"query_lens", "eps", "hadamard", "use_ue8m0"})


class CompressCall(NamedTuple):
    # Causal, over as many tokens as the state's table spans. A row's end is its position plus 1.
    batch: Batch
    values: Tensor  # [outer, inner, series * width]
    logits: Tensor  # likewise
    position_bias: Tensor  # [ratio, series * width]
    norm_weight: Tensor  # [width]
    inv_freq: Tensor  # [pairs]
    state: Tensor  # [pages, page_size, 2 * series * width]
    state_pages: Placement
    cache: StoredRows
    cache_pages: Placement
    eps: float
    hadamard: bool
    power_of_two: bool

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def ratio(self) -> int:
        return self.position_bias.shape[0]

    @property
    def series(self) -> int:
        """The groups of tokens that an entry pools: its own, and if 2 also the one before."""
        return self.position_bias.shape[1] // self.norm_weight.shape[0]

    @property
    def has_no_work(self) -> bool:
        sizes = self.values.numel(), self.state.numel(), self.state_pages.capacity
        return 0 in (*sizes, self.batch.requests)

    def first_needed(self, tokens: Tensor) -> Tensor:
        """Return the first token of the entry that is unfinished after this many."""
        return ((tokens // self.ratio + 1 - self.series) * self.ratio).clamp(min=0)

    def check_values(self) -> None:
        self.batch.queries.check_values()
        state, cache, key_lens = self.state_pages, self.cache_pages, self.batch.keys.lens
        assert key_lens is not None
        assert state.table is not None
        for pages in (state, cache):
            expected = f"a length from 0 to {pages.most_tokens}, which {pages.table_name} spans"
            outside = (key_lens.long() < 0) | (key_lens.long() > pages.most_tokens)
            checks.check_entries("key_lens", key_lens, outside, expected)
        end = key_lens.long()
        start = end - self.batch.queries.lengths(self.device)
        checks.check_entries("key_lens", key_lens, start < 0, "a length that counts the new tokens")

        cache.check_pages(cache.rows_for(start), cache.rows_for(end))
        for tokens in (start, end):
            state.check_pages(self.first_needed(tokens), tokens * (start < end), least=1)
        outside = state.entries_for(start, end) & (state.table.long() >= state.outer)
        expected = f"a page id below {state.outer}, or 0 for a page that is not kept"
        checks.check_entries("state_table", state.table, outside, expected)
