"""The calls of attention, as every back end receives them."""

from typing import NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops._core.torch_private import is_alias
from npu_ops.batch import Batch
from npu_ops.ops.kv_cache.calls import StoredRows

SPARSE_OPS = ("sparse_attention", "sparse_attention_statistics")
# What every kernel of sparse_attention implements. Each adds the other options that it does.
SPARSE_OPTIONS = frozenset(
    {
        "query_rope",
        "key_rope",
        "key_scale",
        "value_scale",
        "query_lens",
        "key_lens",
        "block_table",
        "layout",
        "causal",
        "sinks",
        "return_lse",
        "rounding=fast",
    }
)
COMPRESSED_OPTIONS = frozenset(
    {"compressed", "compressed_scales", "compressed_rope", "indices", "compress_ratio"}
    | {"window_size", "window_indices", "window_table", "block_table", "query_lens", "key_lens"}
    | {"layout", "causal", "sinks", "return_lse"}
)


class SparseCall(NamedTuple):
    """The tensors are canonical: [outer, inner, heads, ...]."""

    batch: Batch
    query: Tensor
    query_rope: Tensor | None
    key: Tensor
    key_rope: Tensor | None
    value: Tensor
    key_scale: Tensor | None  # [..., groups], for codes
    value_scale: Tensor | None
    indices: Tensor  # a row for each KV head
    sinks: Tensor | None  # [query heads]
    scale: float
    out: Tensor
    lse: Tensor | None
    layout: str  # for error messages alone
    max_logits: Tensor | None = None  # like lse
    fast_rounding: bool = False

    @property
    def device(self) -> torch.device:
        return self.query.device

    @property
    def has_no_work(self) -> bool:
        keys = self.batch.keys
        return 0 in (self.indices.numel(), self.batch.requests, keys.capacity, keys.outer)

    @property
    def value_is_key(self) -> bool:
        return _same(self.value, self.key) and _same(self.value_scale, self.key_scale)

    def attend_to_nothing(self) -> None:
        self.out.zero_()
        for each in (self.lse, self.max_logits):
            if each is not None:
                each.fill_(-torch.inf)

    def check_values(self) -> None:
        self.batch.check_values()
        self.batch.check_positions(self.indices, self.layout)


class KeySource(NamedTuple):
    """Rows that serve as both keys and values."""

    batch: Batch
    rows: StoredRows  # canonical, with one head
    indices: Tensor | None  # [outer, inner, 1, k]; None takes every row that a query sees

    @property
    def most_rows(self) -> int:
        """The most that one query attends to."""
        keys, window = self.batch.keys, self.batch.window
        if 0 in (self.batch.requests, keys.capacity, keys.outer):
            return 0
        if self.indices is not None:
            return self.indices.shape[3]
        return keys.capacity if window is None else min(window, keys.capacity)


class CompressedCall(NamedTuple):
    """The tensors are canonical. Both sources have the same queries, dtypes and widths."""

    query: Tensor
    window: KeySource
    compressed: KeySource | None
    sinks: Tensor | None  # [heads]
    scale: float
    out: Tensor
    lse: Tensor | None
    layout: str  # for error messages alone

    @property
    def device(self) -> torch.device:
        return self.query.device

    @property
    def sources(self) -> list[KeySource]:
        """Those that a query may take a row from."""
        return [x for x in (self.window, self.compressed) if x is not None and x.most_rows]

    @property
    def has_no_work(self) -> bool:
        return not self.sources or not self.query.numel()

    def attend_to_nothing(self) -> None:
        self.out.zero_()
        if self.lse is not None:
            self.lse.fill_(-torch.inf)

    def check_values(self) -> None:
        for source, name in ((self.window, "window_indices"), (self.compressed, "indices")):
            if source is not None:
                source.batch.check_values()
                if source.indices is not None:
                    source.batch.check_positions(source.indices, self.layout, name)


class AttendCall(NamedTuple):
    query: Tensor  # [queries, query heads, width]: those of the last tokens
    keys: Tensor  # [pages, page size, KV heads, a contiguous row]
    values: Tensor
    key_mode: str
    value_mode: str
    block_table: Tensor  # [entries]
    length: Tensor  # [1]
    scale: float
    causal: bool
    out: Tensor  # like query, contiguous

    @property
    def device(self) -> torch.device:
        return self.query.device

    def check_values(self) -> None:
        (pages, page_size), table = self.keys.shape[:2], self.block_table
        checks.check_lengths("length", self.length, min(len(table) * page_size, checks.INT32_MAX))
        used = torch.arange(len(table), device=self.device) * page_size < self.length
        bad = used & ((table < 0) | (table >= pages))
        checks.check_entries("block_table", table, bad, f"a page from 0 to {pages - 1}")


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    views = [(x.dtype, x.shape, x.stride(), x.storage_offset()) for x in (first, second)]
    return views[0] == views[1] and is_alias(first, second)
