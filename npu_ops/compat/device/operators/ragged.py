"""Requests of several lengths, whose ends the V4 operators take with a leading 0."""

from collections.abc import Sequence

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.compat.device.operators.arguments import INT32, absent, expect, is_real


def lengths(name: str, ends: Tensor | None, rows: Sequence[int], requests: int) -> Tensor:
    """Each request's number of tokens, where `rows` is [T] or [B, S]."""
    if len(rows) == 2:
        absent("since the tokens are not packed", **{name: ends})
        checks.check_size("the batch", rows[0], requests, requests, "requests")
        return torch.full((requests,), rows[1], dtype=torch.int32)
    ends = expect(name, ends, (requests + 1,), INT32)
    if is_real(ends):
        bad = (ends.diff(prepend=ends[:1]) < 0) | (ends > rows[0])
        bad[0] = ends[0] != 0
        checks.check_entries(name, ends, bad, f"ends that rise from 0 to at most {rows[0]}")
    return ends.diff()


def places(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For runs of these lengths, each item's run and its place in that."""
    run = torch.repeat_interleave(counts.long())
    return run, torch.arange(len(run)) - (counts.cumsum(0) - counts)[run]
