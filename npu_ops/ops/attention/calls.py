"""The calls of sparse attention, and of the ops that find and fill a cache's slots."""

from typing import NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.layout import Batch, from_canonical, is_alias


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
        if self.lse is not None:
            self.lse.fill_(-torch.inf)

    def check_values(self) -> None:
        self.batch.check_values()
        if self.batch.requests:
            request, live = self.batch.live_rows(self.device)
            keys = self.batch.keys.lengths(self.device)[request][..., None, None]
            bad = live[..., None, None] & ((self.indices < -1) | (self.indices >= keys))
            _check_indices(self.indices, bad, self.layout, "a position below its request's length")


class SlotsCall(NamedTuple):
    batch: Batch  # its keys have a table and no lengths
    indices: Tensor  # [outer, inner, heads, k]
    out: Tensor  # likewise
    layout: str  # for error messages alone

    @property
    def device(self) -> torch.device:
        return self.indices.device

    def check_values(self) -> None:
        self.batch.queries.check_values()
        keys, indices = self.batch.keys, self.indices.long()
        request, live = self.batch.live_rows(self.device)
        used = live[..., None, None] & (indices != -1)
        outside = used & ((indices < 0) | (indices >= keys.capacity))
        _check_indices(indices, outside, self.layout, f"a position below {keys.capacity}")
        assert keys.table is not None
        read = torch.zeros_like(keys.table, dtype=torch.bool)
        read[request[..., None, None].expand_as(used)[used], indices[used] // keys.inner] = True
        bad = read & ((keys.table < 0) | (keys.table > checks.INT32_MAX))
        checks.check_entries("block_table", keys.table, bad, "a page id, since a position is on it")


class WriteCall(NamedTuple):
    cache: Tensor  # [pages, page_size, ...]
    slots: Tensor  # [tokens]
    rows: Tensor  # [tokens, ...]
    scale_cache: Tensor | None = None  # [pages, page_size, ..., groups]: then rows are quantised
    power_of_two: bool = False

    @property
    def device(self) -> torch.device:
        return self.cache.device

    def why_not_with_heads(self) -> str | None:
        return None if self.cache.ndim <= 4 else "it takes rows of up to 2 dimensions"

    def with_heads(self) -> "WriteCall":
        """View rows of up to 2 dimensions as [heads, width]."""
        scales = None if self.scale_cache is None else _with_heads(self.scale_cache, 2)
        cache, rows = _with_heads(self.cache, 2), _with_heads(self.rows, 1)
        return self._replace(cache=cache, rows=rows, scale_cache=scales)

    def check_values(self) -> None:
        _check_slots(self.slots, self.cache)


class PrologCall(NamedTuple):
    query: Tensor  # [tokens, heads, width]
    key: Tensor  # [tokens, width]
    weights: Tensor  # [tokens, heads]
    cos: Tensor  # [tokens, pairs]
    sin: Tensor
    norm_weight: Tensor
    norm_bias: Tensor
    key_cache: Tensor  # [pages, page_size, 1, width]
    key_scale_cache: Tensor | None  # [pages, page_size, 1, 1], for codes
    slots: Tensor
    out: Tensor  # these three are contiguous
    query_scale: Tensor | None
    weights_out: Tensor
    interleaved: bool
    rope_last: bool
    hadamard: bool
    power_of_two: bool
    eps: float

    @property
    def device(self) -> torch.device:
        return self.query.device

    def check_values(self) -> None:
        _check_slots(self.slots, self.key_cache)


def _with_heads(tensor: Tensor, leading: int) -> Tensor:
    while tensor.ndim < leading + 2:
        tensor = tensor.unsqueeze(leading)
    return tensor


def _same(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None:
        return first is second
    views = [(x.dtype, x.shape, x.stride(), x.storage_offset()) for x in (first, second)]
    return views[0] == views[1] and is_alias(first, second)


def _check_indices(indices: Tensor, bad: Tensor, layout: str, expected: str) -> None:
    as_given = (from_canonical(each, layout) for each in (indices, bad))
    checks.check_entries("indices", next(as_given), next(as_given), f"-1 or {expected}")


def _check_slots(slots: Tensor, cache: Tensor) -> None:
    count, wide = cache.shape[0] * cache.shape[1], slots.long()
    expected = f"-1 or one of the cache's {count} slots"
    checks.check_entries("slots", slots, (wide < -1) | (wide >= count), expected)
