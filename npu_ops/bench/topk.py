"""topk beside torch.topk, sorted, on scores that are easy and hard for a selection."""

from collections.abc import Iterator
from functools import partial

import torch

import npu_ops
from npu_ops.bench.results import Figure, Result
from npu_ops.bench.timing import best_times

_COUNT, _K = 131072, 2048


def suite(seconds: float) -> Iterator[Result]:
    normal = torch.randn(_COUNT, generator=torch.Generator().manual_seed(0))
    # Each with its target and aim.
    cases = {
        "normal": (normal, 5, 10),
        "clustered in [1, 1.001)": (1 + normal.sigmoid() / 1000, 1, None),
        "99% tied": ((normal - 2.33).relu(), 1, None),
        "all tied": (torch.zeros(_COUNT), 1, None),
        "rising": (normal.sort().values, 1, None),
        "falling": (normal.sort(descending=True).values, 1, None),
    }
    for name, (scores, target, aim) in cases.items():
        ours = partial(npu_ops.topk, scores, _K, backend="cpu")
        times = best_times({"ours": ours, "peer": partial(torch.topk, scores, _K)}, seconds)
        figure = Figure("speedup", times["peer"] / times["ours"], target, aim)
        work = f"{_COUNT} scores, {name}"
        yield Result(work, [figure], times["ours"], "torch.topk", times["peer"])
