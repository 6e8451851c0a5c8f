"""Sends each token to the ranks that hold its experts, and brings their results back."""

import torch
import torch.distributed as dist
from torch import Tensor

from npu_ops._core import checks
from npu_ops.compat.device.operators.arguments import (
    INT32,
    expect,
    expect_entries,
    is_real,
    multiple_of,
    one_of,
)
from npu_ops.compat.device.operators.permutation import expert_major


def expect_member(group: dist.ProcessGroup, **size_and_rank: int) -> None:
    truths = group.size(), group.rank()
    for (name, value), truth in zip(size_and_rank.items(), truths, strict=True):
        one_of(name, value, (truth,))


def active_pairs(name: str, ids: Tensor, mask: Tensor | None, tokens: int, experts: int) -> Tensor:
    """Check each token's experts, and return which pairs of a token and a choice take part."""
    choices = expect(name, ids, (tokens, "K"), INT32).shape[1]
    checks.check_size(name, choices, 1, min(16, experts), "choices")
    active = torch.ones_like(ids, dtype=torch.bool)
    if mask is not None:
        expect("x_active_mask", mask, ids.shape[: max(1, mask.ndim)], (torch.bool,))
        if mask.ndim == 1 and is_real(mask):
            late = mask & ((~mask).cumsum(0) > 0)
            checks.check_entries("x_active_mask", mask, late, "False, since one stands before it")
        active &= mask.view(tokens, -1)
    expect_entries(name, ids.where(active, 0), 0, experts - 1)
    return active


class Exchange:
    """One rank's part. Experts are dealt out in order, the same number to each rank."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        ids: Tensor,
        active: Tensor,
        experts: int,
        counts: Tensor | None = None,
    ) -> None:
        """`counts` is [ranks, local experts]: what this rank receives. None asks the others."""
        ranks = group.size()
        multiple_of("the number of experts", experts, ranks)
        self._group, self._shape = group, ids.shape
        pairs, chosen = active.flatten().nonzero()[:, 0], ids[active].long()
        self.pairs = pairs[chosen.argsort(stable=True)]  # in the order in which they are sent
        self.tokens = self.pairs // ids.shape[1]
        sent = chosen.bincount(minlength=experts).view(ranks, -1)
        self.counts = self._swap(sent, [1] * ranks, [1] * ranks) if counts is None else counts
        self._sent, self._received = sent.sum(1).tolist(), self.counts.sum(1).tolist()
        self._order = expert_major(self.counts, sum(self._received))

    def send(self, rows: Tensor) -> Tensor:
        """Take a row for each of `pairs`, and return this rank's rows, expert by expert."""
        return self._swap(rows, self._sent, self._received)[self._order]

    def combine(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Return the experts' rows to their tokens, and sum them in float32."""
        back = self._swap(rows[self._order.argsort()], self._received, self._sent)
        terms = back.float() * weights.flatten()[self.pairs, None]
        return terms.new_zeros(self._shape[0], rows.shape[1]).index_add(0, self.tokens, terms)

    def _swap(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        width = rows.shape[1:].numel() * rows.itemsize
        outgoing = rows.detach().contiguous().flatten().view(torch.uint8)
        incoming = outgoing.new_empty(sum(received) * width)
        taken, given = ([count * width for count in counts] for counts in (received, sent))
        dist.all_to_all_single(incoming, outgoing, taken, given, group=self._group)
        return incoming.view(rows.dtype).view(sum(received), *rows.shape[1:])
