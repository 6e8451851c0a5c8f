"""The collectives: an exchange of results, and before it a check that all ranks can make it."""

import hashlib
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from npu_ops import dispatch
from npu_ops._core import checks
from npu_ops.batch import Batch
from npu_ops.errors import BackendUnavailable, ParametersInvalid

Common = dict[str, object]


class Ranks:
    def __init__(self, group: dist.ProcessGroup | None, device: torch.device) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            checks.refuse("group", "a process group; call init_process_group first", group)
        if group is not None and not isinstance(group, dist.ProcessGroup):
            checks.refuse("group", "a process group that this rank is in", checks.shown(group))
        self._group, self._device = group, device
        self.rank, self.count = dist.get_rank(group), dist.get_world_size(group)
        self.checks_values = dispatch.checks_values_on(device.type)

    def gather(self, *tensors: Tensor) -> list[Tensor]:
        """Return each tensor from every rank, as [ranks, ...], in one collective.

        Wider dtypes must come first.
        """
        parts = [each.contiguous().view(-1).view(torch.uint8) for each in tensors]
        sizes = [len(part) for part in parts]
        if sum(sizes) == 0:
            return [each.expand(self.count, *each.shape) for each in tensors]
        own = torch.cat([*parts, parts[0].new_zeros(-sum(sizes) % 8)])
        gathered = own.new_empty(self.count, len(own))
        dist.all_gather(list(gathered), own, self._group)
        pieces = gathered[:, : sum(sizes)].split(sizes, 1)
        pairs = zip(pieces, tensors, strict=True)
        return [piece.view(like.dtype).view(self.count, *like.shape) for piece, like in pairs]

    @contextmanager
    def cross_rank_check(self, op: str) -> Iterator[Common]:
        """If checks are on, all ranks raise when one does, or when the common they note differ."""
        common: Common = {"op": op}
        if not self.checks_values:
            yield common
            return
        try:
            yield common
        except Exception as error:
            self._compare({"error": (_kind_of(error), str(error))})
            raise
        self._compare(
            {name: x.tolist() if isinstance(x, Tensor) else x for name, x in common.items()}
        )

    def _compare(self, common: Common) -> None:
        digest = hashlib.sha256(repr(common).encode()).digest()
        [digests] = self.gather(torch.tensor(list(digest), dtype=torch.uint8, device=self._device))
        if bool((digests == digests[0]).all()):
            return
        gathered: list[Common] = [{}] * self.count
        dist.all_gather_object(gathered, common, self._group)
        if "error" in common:
            return
        for rank, theirs in enumerate(gathered):
            if isinstance(failure := theirs.get("error"), tuple):
                raise failure[0](f"{failure[1]} (on rank {rank})")
        for name in gathered[0]:
            values = [each.get(name) for each in gathered]
            if len(set(map(repr, values))) > 1:
                got = ", ".join(
                    f"{reprlib.repr(x)} on rank {rank}" for rank, x in enumerate(values)
                )
                checks.refuse(name, "the same on every rank", got)


def _kind_of(error: Exception) -> type[Exception]:
    return (
        type(error) if isinstance(error, ParametersInvalid | BackendUnavailable) else RuntimeError
    )


def batch_arguments(batch: Batch, query: Tensor, layout: str) -> Common:
    return {
        "query": (list(query.shape), query.dtype),
        "layout": layout,
        "key's page size": batch.keys.inner,
        "query_lens": batch.queries.lens,
        "key_lens": batch.keys.lens,
        "key_ranges": batch.key_ranges,
        "causal": batch.causal,
    }
