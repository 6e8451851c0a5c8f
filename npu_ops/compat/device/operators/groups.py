"""Group lists, which say how many consecutive rows belong to each expert."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from npu_ops._core import checks
from npu_ops.compat.device.operators.arguments import (
    INT64,
    expect,
    expect_entries,
    is_real,
    one_of,
)

ENDS, COUNTS, PAIRS = 0, 1, 2


class Run(NamedTuple):
    expert: int
    rows: slice


def runs(name: str, groups: Tensor, kind: int, experts: int, rows: int) -> list[Run]:
    """The runs that are not empty. They may stop short of `rows`. A fake tensor has none."""
    one_of("group_list_type", kind, (ENDS, COUNTS, PAIRS))
    expect(name, groups, ("E", 2) if kind == PAIRS else (experts,), INT64)
    if not is_real(groups):
        return []
    owners = torch.arange(experts)
    if kind == PAIRS:
        owners, groups = groups.unbind(1)
        expect_entries(name, owners, 0, experts - 1)
    counts = groups.diff(prepend=groups.new_zeros(1)) if kind == ENDS else groups
    expected = "ends that never fall" if kind == ENDS else "a count of 0 or more"
    checks.check_entries(name, groups, counts < 0, expected)
    if (total := int(counts.sum())) > rows:
        checks.refuse(name, f"groups of at most {rows} rows in all", total)
    return [
        Run(expert, slice(end - count, end))
        for expert, count, end in zip(
            owners.tolist(), counts.tolist(), counts.cumsum(0).tolist(), strict=True
        )
        if count
    ]


def by_expert(tensors: Sequence[Tensor], rank: int) -> Sequence[Tensor]:
    """One tensor of `rank` axes for each expert, from such a list or from a list of one stack."""
    return tensors[0].unbind() if len(tensors) == 1 and tensors[0].ndim > rank else tensors


def expect_each(
    name: str,
    tensors: Sequence[Tensor] | None,
    experts: int,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
) -> Sequence[Tensor]:
    if not tensors:
        checks.refuse(name, "a list of tensors", tensors)
    if len(tensors) == 1 and tensors[0].ndim > len(shape):
        return expect(name, tensors[0], (experts, *shape), dtypes).unbind()
    one_of(f"{name}'s length", len(tensors), (experts,))
    return [expect(f"{name}[{i}]", each, shape, dtypes) for i, each in enumerate(tensors)]
