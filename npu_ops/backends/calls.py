"""Each op's call, as every back end receives it."""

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


class IndexerCall(NamedTuple):
    """Outputs have one row for each slot of the query, under any leading shape."""

    inputs: IndexerInputs
    indices: Tensor | None  # [..., top_k]; None asks for every score
    scores: Tensor | None  # shaped like indices, or else [..., capacity]
    sorted: bool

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
