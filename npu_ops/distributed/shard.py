"""Positions in a request, and among the keys that one rank holds of it."""

from typing import NamedTuple

from torch import Tensor

from npu_ops._core import checks
from npu_ops.batch import Batch, Placement


class Shard(NamedTuple):
    rank: int
    ranks: int
    page_size: int

    def holds(self, positions: Tensor) -> Tensor:
        return positions // self.page_size % self.ranks == self.rank

    def held_before(self, positions: Tensor) -> Tensor:
        """Count this rank's keys before each position. For one that it holds, that is its place."""
        size, cycle = self.page_size, self.page_size * self.ranks
        return positions // cycle * size + (positions % cycle - self.rank * size).clamp(0, size)

    def in_request(self, places: Tensor) -> Tensor:
        size = self.page_size
        return (places // size * self.ranks + self.rank) * size + places % size


def of_whole_requests(batch: Batch) -> Batch:
    """Free a checked batch's lengths from this rank's share of the pages."""
    if batch.keys.table is None:
        checks.refuse("block_table", "this rank's pages of each request", None)
    checks.check_size("key", batch.keys.inner, 1, checks.MAX_KEYS, "keys a page")
    keys = Placement(batch.requests, checks.MAX_KEYS, False, None, batch.keys.lens, "key_lens")
    return batch._replace(keys=keys)
