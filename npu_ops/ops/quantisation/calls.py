"""The calls of the quantisation ops, as every back end receives them."""

from typing import NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks


class Block(NamedTuple):
    """Each from 1 to the matrix's size."""

    rows: int
    columns: int


class AscendRule(NamedTuple):
    """scale = min(max(amax, min_amax) / largest_code, ceiling), over the finite values."""

    largest_code: float
    min_scale: float = 0.0
    # These two are DeepSeek's, and only the cache writers set them.
    min_amax: float = 0.0
    power_of_two: bool = False

    @property
    def ceiling(self) -> float:
        most = torch.finfo(torch.float32).max
        return min(1 / self.min_scale, most) if self.min_scale else most


class FastDeployRule(NamedTuple):
    """scale = max(amax, 1e-10) / 448, for float8_e4m3fn."""

    fine_grained: bool
    power_of_two: bool


class QuantiseCall(NamedTuple):
    x: Tensor  # [A, B, M, N]
    codes: Tensor  # like x, with any strides; its dtype names the format
    scales: Tensor  # [A, B, block rows or more, block columns], with any strides; spare rows get 0
    block: Block
    rule: AscendRule | FastDeployRule
    per_tensor: bool = False  # then scales is [1, 1, 1, 1], shared by all blocks
    live_rows: Tensor | None = None  # [B], for blocks of one row; the other rows get 0
    smooth: Tensor | None = None  # [groups, N]: x is multiplied by its row's group's factors
    group_ends: Tensor | None = None  # [groups], counted over all matrices; None for one group

    @property
    def device(self) -> torch.device:
        return self.x.device

    def groups(self) -> Tensor | None:
        """Return each row's group, as [A, B, M]."""
        if (ends := self.group_ends) is None:
            return None
        row = torch.arange(self.x.shape[:-1].numel(), device=self.device)
        group = torch.searchsorted(ends.long().contiguous(), row, right=True)
        return group.clamp(max=len(ends) - 1).view(self.x.shape[:-1])

    def check_values(self) -> None:
        if (ends := self.group_ends) is not None:
            wide, rows = ends.long(), self.x.shape[:-1].numel()
            bad = (wide < torch.cat([wide.new_zeros(1), wide[:-1]])) | (wide > rows)
            bad[-1] = wide[-1] != rows
            expected = f"cumulative row counts that rise from 0 or more and end at {rows}"
            checks.check_entries("group_index", ends, bad, expected)


class DequantiseCall(NamedTuple):
    codes: Tensor  # [A, B, M, N]
    scales: Tensor  # [A, B, block rows, block columns]
    out: Tensor  # like codes
    block: Block

    @property
    def device(self) -> torch.device:
        return self.codes.device

    def check_values(self) -> None:
        """Every code and scale is legal."""


QUANTISING_OPS = (
    "npu_dynamic_block_quant",
    "npu_dynamic_quant",
    "fa_block_quant_preprocess",
    "per_token_quant",
    "per_token_quant_padding",
    "masked_per_token_quant",
)
# What every quantising kernel implements. Each adds the other options that it does.
BLOCK_OPTIONS = frozenset(
    {"block_size", "row_block_size", "col_block_size", "layout", "dst_type", "min_scale"}
)
VENDOR_OPTIONS = BLOCK_OPTIONS | {
    "round_mode",
    "dst_type_max",
    "quant_mode=pertensor",
    "smooth_scales",
    "group_index",
}
