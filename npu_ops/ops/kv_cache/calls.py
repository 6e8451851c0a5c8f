"""The calls behind the KV cache: its codecs, and attention over its pages."""

from typing import NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.formats.keys import TQ_BLOCK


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
