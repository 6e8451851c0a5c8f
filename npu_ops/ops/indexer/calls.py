"""The calls of the indexer and of top-k."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks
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

    @property
    def has_no_work(self) -> bool:
        batch, outputs = self.inputs.batch, (self.indices, self.scores)
        sizes = (each.numel() for each in (*outputs, self.inputs.key) if each is not None)
        return 0 in (*sizes, batch.keys.capacity, batch.requests)

    def select_nothing(self) -> None:
        for output, padding in ((self.indices, -1), (self.scores, -torch.inf)):
            if output is not None:
                output.fill_(padding)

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
