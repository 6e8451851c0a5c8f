"""Each op's call, as every back end receives it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from npu_ops import checks
from npu_ops.layout import Batch


class IndexerInputs(NamedTuple):
    batch: Batch
    query: Tensor  # [outer, inner, heads, width]
    key: Tensor  # [outer, inner, 1, width]
    weights: Tensor  # [outer, inner, heads]
    query_scale: Tensor | None  # [outer, inner, heads]
    key_scale: Tensor | None  # [outer, inner, 1]
    ascend_rounding: bool


@dataclass(frozen=True)  # PyPTO would turn a NamedTuple into a plain tuple
class Tiling:
    """How the PyPTO indexer cuts up its work; see LightningIndexerConfigs."""

    unroll_list: tuple[int, ...] = (32, 8, 2, 1)
    s1_tile: int = 2
    topk_tile: int = 8192
    c1_tile: tuple[int, ...] = (128, 128, 128, 128, 128, 128)
    c2_tile: tuple[int, ...] = (16, 16, 128, 128, 128, 128)
    cube_l1_reuse_setting: tuple[tuple[int, int], ...] = ((-1, 32),)
    vec_nbuffer_setting: tuple[tuple[int, int], ...] = ((-1, 1),)


class IndexerCall(NamedTuple):
    """Outputs are contiguous, with one row for each slot of the query, under any leading shape."""

    inputs: IndexerInputs
    indices: Tensor | None  # [..., top_k]; None asks for every score
    scores: Tensor | None  # shaped like indices, or else [..., capacity]
    sorted: bool
    tiling: Tiling = Tiling()

    @property
    def device(self) -> torch.device:
        return self.inputs.query.device

    def check_values(self) -> None:
        self.inputs.batch.check_values()


class TopkCall(NamedTuple):
    scores: Tensor  # [rows, n]
    lengths: Tensor | None  # [rows] once flattened; error messages index it as it came
    indices: Tensor  # [rows, k]
    sorted: bool

    @property
    def device(self) -> torch.device:
        return self.scores.device

    def check_values(self) -> None:
        if self.lengths is not None:
            checks.check_lengths("lengths", self.lengths, self.scores.shape[1])


class Block(NamedTuple):
    """Each from 1 to the matrix's size."""

    rows: int
    columns: int


class AscendRule(NamedTuple):
    """scale = min(amax / largest_code, ceiling), over the finite values."""

    largest_code: float
    min_scale: float = 0.0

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
