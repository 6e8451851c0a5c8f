"""What a benchmark reports, and whether it meets its target."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from npu_ops.bench.timing import Work, best_times, torch_threads

# How each kind of figure reads.
_FORMS = {
    "speedup": "{}x",
    "share_of_limit": "{}%",
    "bytes_per_key": "{} bytes a key",
    "times_a_copy": "{}x a copy",
    "time_ratio": "{}x the time",
    "relative_mse": "relative MSE {}",
    "mib_over_budget": "{} MiB over the budget",
    "extra_mib": "{} MiB extra",
    "overlap": "{}% of the same keys",
    "tflops": "{} TFLOPS",
    "microseconds": "{} µs",
    "extra_microseconds": "{} µs more",
    "extra_seconds": "{} s more",
    "share_of_all_live": "{}x the time, without the zero fill",
    "modelled_cycles": "{} modelled cycles",
}


def rounded(value: float) -> str:
    """Three significant digits, since timings hold no more. An integer is shown exactly."""
    return f"{value:,}" if isinstance(value, int) else f"{float(f'{value:.3g}'):,g}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    unit, factor = ("µs", 1e6) if seconds < 1e-3 else ("ms", 1e3) if seconds < 1 else ("s", 1)
    return f"{rounded(seconds * factor)} {unit}"


class Figure(NamedTuple):
    name: str  # a key of _FORMS
    value: float
    target: float | None = None
    aim: float | None = None

    @property
    def text(self) -> str:
        form = _FORMS[self.name]
        return form.format(rounded(self.value * 100 if "%" in form else self.value))

    @property
    def is_against_a_limit(self) -> bool:
        return self.name in ("share_of_limit", "times_a_copy")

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
