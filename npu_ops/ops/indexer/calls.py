"""The calls of the indexer, its prolog and top-k, as every back end receives them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.batch import Batch
from npu_ops.formats.keys import KeyFormat
from npu_ops.ops.kv_cache.calls import check_slots

SELECTING_OPS = ("lightning_indexer", "lightning_indexer_decode")
# What every indexer kernel implements. Each adds the other options that it does.
INDEXER_OPTIONS = frozenset(
    {"query_scale", "key_scale", "query_lens", "key_lens", "block_table", "layout"}
    | {"top_k", "selected_count", "sorted", "rounding=ascend", "rounding=fast"}
    | {"unroll_list", "tiles", "cube_l1_reuse_setting", "vec_nbuffer_setting"}  # never in a result
)
PROLOG_OPTIONS = frozenset({"eps", "interleaved", "rope_last", "hadamard", "use_ue8m0"})


class IndexerInputs(NamedTuple):
    batch: Batch
    query: Tensor  # [outer, inner, heads, width]
    key: Tensor  # [outer, inner, 1, width]
    weights: Tensor  # [outer, inner, heads]
    query_scale: Tensor | None  # [outer, inner, heads], and for MXFP4 an axis of groups
    key_scale: Tensor | None  # [outer, inner, 1], likewise
    rounding: str
    format: KeyFormat  # of the query and the key

    @property
    def ascend_rounding(self) -> bool:
        return self.rounding == "ascend"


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
    query_out: Tensor  # these three are contiguous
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
        check_slots(self.slots, self.key_cache)
