"""Splits a patched layer's decode step into its stages."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pkgutil import resolve_name
from typing import Any
from unittest import mock

from npu_ops.bench.results import Result
from npu_ops.bench.timing import Work, time_once

Stages = dict[str, list[str]]  # the functions that each stage's time is spent in
_ABSORBED = "npu_ops.integrations.transformers.absorbed"
_STAGES = {
    "projections": ["torch.nn.functional.linear"],
    "absorbed projections": [f"{_ABSORBED}.to_latent", f"{_ABSORBED}.from_latent"],
    "prolog and cache writes": ["npu_ops.indexer_prolog", "npu_ops.write_cache"],
    "indexer": ["npu_ops.lightning_indexer"],
    "attention": ["npu_ops.sparse_attention"],
}
_LEAST_STEPS = 3


def _timed_step(step: Work, stages: Stages) -> dict[str, float]:
    times = dict.fromkeys(stages, 0.0)

    def timed(stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **options)
            times[stage] += time.perf_counter() - start
            return result

        return call

    with ExitStack() as stack:
        for stage, functions in stages.items():
            for name in functions:
                stack.enter_context(mock.patch(name, timed(stage, resolve_name(name))))
        whole = time_once(step)
    return times | {"everything else": whole - sum(times.values()), "the whole step": whole}


def of_fastest_step(
    work: str, step: Work, seconds: float, stages: Stages = _STAGES
) -> Iterator[Result]:
    steps: list[dict[str, float]] = []
    end = time.perf_counter() + seconds
    while len(steps) < _LEAST_STEPS or time.perf_counter() < end:
        steps.append(_timed_step(step, stages))
    for stage, spent in min(steps, key=lambda times: times["the whole step"]).items():
        yield Result(f"{work}: {stage}", [], spent)
