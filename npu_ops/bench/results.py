"""What a benchmark reports, and whether it meets its target."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

from npu_ops.bench.timing import Work, best_times, torch_threads


class Figure(NamedTuple):
    name: Literal[
        "speedup",
        "share_of_limit",
        "bytes_per_key",
        "times_a_copy",
        "time_ratio",
        "relative_mse",
        "mib_over_budget",
        "extra_mib",
        "overlap",
        "tflops",
        "microseconds",
        "extra_microseconds",
        "extra_seconds",
        "share_of_all_live",
        "modelled_cycles",
    ]
    value: float
    target: float | None = None
    aim: float | None = None

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        if self.name not in ("speedup", "share_of_limit"):
            return self.value <= self.target
        return self.value >= self.target


class Result(NamedTuple):
    work: str
    figures: list[Figure]
    seconds: float | None = None
    baseline: str | None = None
    baseline_seconds: float | None = None


def against_fastest(
    work: str,
    times: Mapping[Any, float],
    baselines: Iterable[Any],
    *target: float | None,
    ours: str = "ours",
) -> Result:
    """Report our speed-up over the fastest of the baselines, if there is any."""
    if (fastest := min(baselines, key=times.__getitem__, default=None)) is None:
        return Result(work, [], times[ours])
    figure = Figure("speedup", times[fastest] / times[ours], *target)
    return Result(work, [figure], times[ours], str(fastest), times[fastest])


def on_two_threads(work: str, ours: Work, seconds: float) -> Result:
    def on(threads: int) -> None:
        with torch_threads(threads):
            ours()

    times = best_times({"ours, one thread": partial(on, 1), "ours": partial(on, 2)}, seconds)
    return against_fastest(f"{work}, two threads", times, ["ours, one thread"], 1.8)
