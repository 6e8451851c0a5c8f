"""The calls that find, encode and write a cache's rows, as every back end receives them."""

from typing import NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.batch import Batch
from npu_ops.formats.keys import MXFP4, TQ_BLOCK
from npu_ops.layout import check_indices


def tq_blocks(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return float32 [..., blocks, 32], padded with zeros, and each block's root mean square."""
    padded = torch.nn.functional.pad(values.float(), (0, -values.shape[-1] % TQ_BLOCK))
    blocks = padded.unflatten(-1, (padded.shape[-1] // TQ_BLOCK, TQ_BLOCK))
    # Python's sum adds in index order, which the stored bytes depend on.
    squares = sum((blocks * blocks).unbind(-1), torch.zeros_like(blocks[..., 0]))
    return blocks, (squares / TQ_BLOCK).sqrt()


class EncodeCall(NamedTuple):
    values: Tensor  # [tokens, heads, width]
    rows: Tensor  # uint8 [tokens, heads, bytes], contiguous
    mode: str
    name: str  # of the values, for errors

    @property
    def device(self) -> torch.device:
        return self.values.device

    def check_values(self) -> None:
        values = self.values.detach()
        finite = f"a finite number, for mode {self.mode}"
        checks.check_entries(self.name, values, ~values.isfinite(), finite)
        if self.mode == "int8":
            spread = values.float().amax(-1) - values.float().amin(-1)
            too_wide = ~(128 * spread).isfinite()
            checks.check_entries(self.name, spread, too_wide, "a range below 2**121, for mode int8")
        else:
            size = tq_blocks(values)[1].amax(-1)
            fits = f"blocks whose root mean square fits float16, for mode {self.mode}"
            checks.check_entries(self.name, size, ~size.half().isfinite(), fits)


class DecodeCall(NamedTuple):
    rows: Tensor  # uint8 [tokens, heads, bytes], contiguous
    out: Tensor  # [tokens, heads, width], contiguous
    mode: str

    @property
    def device(self) -> torch.device:
        return self.rows.device

    def check_values(self) -> None:
        """Any bytes decode."""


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
        check_indices(indices, outside, self.layout, f"a position below {keys.capacity}")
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

    def unsupported_rank(self) -> str | None:
        return None if self.cache.ndim <= 4 else "it takes rows of up to 2 dimensions"

    def with_heads(self) -> "WriteCall":
        """View rows of up to 2 dimensions as [heads, width]."""
        scales = None if self.scale_cache is None else _with_heads(self.scale_cache, 2)
        cache, rows = _with_heads(self.cache, 2), _with_heads(self.rows, 1)
        return self._replace(cache=cache, rows=rows, scale_cache=scales)

    def check_values(self) -> None:
        check_slots(self.slots, self.cache)


class StoredRows(NamedTuple):
    """Rows of floats, or quantised channels with their scales and perhaps a part in floats."""

    values: Tensor  # [outer, inner, heads, items]
    scales: Tensor | None  # [outer, inner, heads, groups]
    rope: Tensor | None  # [outer, inner, heads, channels]

    @property
    def is_mxfp4(self) -> bool:
        return self.values.dtype == MXFP4.storage_dtype

    @property
    def value_width(self) -> int:
        return MXFP4.width_of(self.values) if self.is_mxfp4 else self.values.shape[-1]

    @property
    def width(self) -> int:
        return self.value_width + (0 if self.rope is None else self.rope.shape[-1])

    @property
    def needs_powers_of_two(self) -> bool:
        return self.scales is not None and self.scales.dtype == torch.float8_e8m0fnu


class PackedWriteCall(NamedTuple):
    cache: StoredRows
    slots: Tensor  # [tokens]
    rows: Tensor  # [tokens, heads, width]
    power_of_two: bool

    @property
    def device(self) -> torch.device:
        return self.rows.device

    def check_values(self) -> None:
        check_slots(self.slots, self.cache.values)


def _with_heads(tensor: Tensor, leading: int) -> Tensor:
    while tensor.ndim < leading + 2:
        tensor = tensor.unsqueeze(leading)
    return tensor


def check_slots(slots: Tensor, cache: Tensor) -> None:
    count, wide = cache.shape[0] * cache.shape[1], slots.long()
    expected = f"-1 or one of the cache's {count} slots"
    checks.check_entries("slots", slots, (wide < -1) | (wide >= count), expected)
