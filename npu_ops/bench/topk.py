"""Sorted top-k against the faster of NumPy and torch, on easy and on hard scores."""

from collections.abc import Iterator
from functools import partial

import numpy
import torch

import npu_ops
from npu_ops.bench.results import Result, against_fastest
from npu_ops.bench.timing import Work, best_times

_COUNT, _K = 131072, 2048


def by_numpy(scores: numpy.ndarray, k: int) -> numpy.ndarray:
    best = scores.argpartition(-k)[-k:]
    return best[scores[best].argsort()[::-1]]


def suite(seconds: float) -> Iterator[Result]:
    normal = torch.randn(_COUNT, generator=torch.Generator().manual_seed(0))
    # Each with its target and aim.
    cases = {
        "normal": (normal, 3, 10),
        "clustered in [1, 1.001)": (1 + normal.sigmoid() / 1000, 1, None),
        "99% tied": ((normal - 2.33).relu(), 1, None),
        "all tied": (torch.zeros(_COUNT), 1, None),
        "rising": (normal.sort().values, 1, None),
        "falling": (normal.sort(descending=True).values, 1, None),
    }
    for name, (scores, target, aim) in cases.items():
        ours = partial(npu_ops.topk, scores, _K, backend="cpu")
        baselines: dict[str, Work] = {
            "torch.topk": partial(torch.topk, scores, _K),
            "numpy.argpartition": partial(by_numpy, scores.numpy(), _K),
        }
        times = best_times({"ours": ours, **baselines}, seconds)
        yield against_fastest(f"{_COUNT} scores, {name}", times, baselines, target, aim)
