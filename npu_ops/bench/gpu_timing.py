"""Measures time on a GPU: replayed from a CUDA graph, or as a caller without one waits."""

import functools
import statistics
import time
from collections.abc import Mapping
from functools import partial

import torch

from npu_ops.bench.results import Result, against_fastest
from npu_ops.bench.timing import Work, best_times

_LEAST_TURNS = 15


def median_times(contenders: Mapping[str, Work], seconds: float) -> dict[str, float]:
    """Device time from a cold L2. Reading flushes it, so no write-back falls on the contender."""
    flush = torch.empty(64 << 20, dtype=torch.int32, device="cuda")
    graphs = {name: torch.cuda.CUDAGraph() for name in contenders}
    for name, work in contenders.items():
        work()  # compiles
        with torch.cuda.graph(graphs[name]):
            work()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    end, turns = time.perf_counter() + seconds, 0
    while turns < _LEAST_TURNS or time.perf_counter() < end:
        for name, graph in graphs.items():
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            flush.max()
            start.record()
            graph.replay()
            stop.record()
            stop.synchronize()
            times[name].append(start.elapsed_time(stop) / 1e3)
        turns += 1
    return {name: statistics.median(each) for name, each in times.items()}


def compared(
    work: str, ours: Work, baselines: Mapping[str, Work], seconds: float, *target: float
) -> Result:
    return against_fastest(
        work, median_times({"ours": ours, **baselines}, seconds), baselines, *target
    )


@functools.cache
def copy_bandwidth() -> float:
    """Bytes read and written a second, by a copy of 1 GiB."""
    source, target = torch.randn(2, 1 << 28, device="cuda")
    # In a graph, copy_ goes to the copy engines, which are slower than a kernel.
    copies = {
        "copy_": partial(target.copy_, source),
        "kernel": partial(torch.neg, source, out=target),
    }
    return 2 * int(source.nbytes) / min(median_times(copies, 0).values())


def wall_times(contenders: Mapping[str, Work], seconds: float) -> dict[str, float]:
    """From the Python call until its result is ready."""

    def waited_for(work: Work) -> None:
        work()
        torch.cuda.synchronize()

    return best_times({name: partial(waited_for, x) for name, x in contenders.items()}, seconds)
