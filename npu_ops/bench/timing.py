"""Measures time and memory."""

import ctypes
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch

Work = Callable[[], object]
Name = TypeVar("Name")

# A contender repeats for this long before the next one's turn, so that it runs from warm caches.
_TURN_SECONDS = 0.01
_LEAST_TURNS = 3
_SET_THP_DISABLE, _GET_THP_DISABLE = 41, 42  # for prctl


def time_once(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def best_of_turn(work: Work) -> float:
    end = time.perf_counter() + _TURN_SECONDS
    best = time_once(work)
    while time.perf_counter() < end:
        best = min(best, time_once(work))
    return best


def best_times(contenders: Mapping[Name, Work], seconds: float) -> dict[Name, float]:
    """Return each one's shortest time. They take turns, so a busy spell falls on all alike."""
    best = dict.fromkeys(contenders, math.inf)
    end, turns = time.perf_counter() + seconds, 0
    while turns < _LEAST_TURNS or time.perf_counter() < end:
        for name, work in contenders.items():
            best[name] = min(best[name], best_of_turn(work))
        turns += 1
    return best


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def peak_bytes(work: Work) -> int:
    """Return how far the process's resident memory rises during `work`."""
    libc = ctypes.CDLL(None)
    was_disabled = libc.prctl(_GET_THP_DISABLE, 0, 0, 0, 0)
    libc.prctl(_SET_THP_DISABLE, 1, 0, 0, 0)  # huge pages would round each buffer up by megabytes
    try:
        libc.malloc_trim(0)  # or freed memory would be reused unseen
        Path("/proc/self/clear_refs").write_text("5")  # lowers the mark to the present size
        before = _status_bytes("VmHWM")
        work()
        return _status_bytes("VmHWM") - before
    finally:
        libc.prctl(_SET_THP_DISABLE, was_disabled, 0, 0, 0)


def peak_anonymous_bytes(work: Work) -> int:
    """Return how far memory that no file backs rises during `work`. Linux keeps no mark of it."""
    ctypes.CDLL(None).malloc_trim(0)
    before = peak = _status_bytes("RssAnon")
    with ThreadPoolExecutor(1) as executor:
        running = executor.submit(work)
        while not wait([running], timeout=0.0005).done:
            peak = max(peak, _status_bytes("RssAnon"))
        running.result()
    return peak - before


def _status_bytes(field: str) -> int:
    [kibibytes] = re.findall(field + r":\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)
