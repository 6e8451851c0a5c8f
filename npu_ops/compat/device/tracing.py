"""Counts what would cost time on a card, by line of the user's code."""

import functools
import inspect
import os
import site
import sysconfig
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

import npu_ops
from npu_ops.compat.device import capture, native, rules, watchers

_LONGEST_LIST = 20


class Site(NamedTuple):
    """An op, and the line that caused it."""

    file: str
    line: int
    op: str


class Trace:
    """Counts of events, each a `collections.Counter` of `(file, line, op)`. Print it for a report.

    Attributes:
        launches: Kernels and copies. Replaying a graph is one launch, and capturing it is none.
        synchronisations: Times that the host waited for the card.
        ai_cpu_ops: Ops that CANN runs on the chip's slow AI CPU.
        strided_copies: Copies of a whole tensor, made only because it was strided.
    """

    def __init__(self) -> None:
        self.launches: Counter[Site] = Counter()
        self.synchronisations: Counter[Site] = Counter()
        self.ai_cpu_ops: Counter[Site] = Counter()
        self.strided_copies: Counter[Site] = Counter()

    def __str__(self) -> str:
        sections = {
            "Kernel launches": self.launches,
            "Host synchronisations": self.synchronisations,
            "Ops on the AI CPU": self.ai_cpu_ops,
            "Copies of strided tensors": self.strided_copies,
        }
        return "\n".join(line for each in sections.items() for line in _section(*each))


def _section(title: str, counts: Counter[Site]) -> Iterator[str]:
    yield f"{title}: {counts.total()}"
    lines: dict[str, Counter[str]] = {}
    for (file, line, op), count in counts.items():
        place = f"{file.removeprefix(os.getcwd() + os.sep)}:{line}"
        lines.setdefault(place, Counter())[op.removeprefix("aten::")] += count
    ranked = sorted(lines.items(), key=lambda item: -item[1].total())
    for place, ops in ranked[:_LONGEST_LIST]:
        names = [op for op, _ in ops.most_common()]
        rest = f" and {len(names) - 4} more" if len(names) > 4 else ""
        yield f"{ops.total():>9}  {place}  {', '.join(names[:4])}{rest}"
    if len(ranked) > _LONGEST_LIST:
        yield f"{'':>9}  and {len(ranked) - _LONGEST_LIST} more lines"


class _Counting(watchers.Watcher):
    def __init__(self, counts: Trace) -> None:
        self.counts = counts

    def on_launch(self, op: str, arguments: Mapping[str, Any]) -> None:
        where, chip = _site(op), native.chip()
        if capture.current() is None:
            self.counts.launches[where] += 1
        if op.startswith("aten::"):
            slow = {"ai_cpu": self.counts.ai_cpu_ops, "strided_copy": self.counts.strided_copies}
            for kind, _ in rules.slow_paths(op, arguments, chip.name, str(chip.cann)):
                slow[kind][where] += 1

    def on_synchronisation(self, op: str, reason: str) -> None:
        self.counts.synchronisations[_site(op)] += 1


@contextmanager
def trace() -> Iterator[Trace]:
    """Count the launches, host synchronisations and slow ops of every thread on the virtual NPU.

    Yields:
        The counts, which grow until the `with` statement ends.
    """
    native.require("compat.trace")
    counting = _Counting(Trace())
    watchers.add(counting)
    try:
        yield counting.counts
    finally:
        watchers.remove(counting)


def _site(op: str) -> Site:
    """The innermost line of the user's own; or failing that, of a library other than ours."""
    best, nearest, frame = Site("<unknown>", 0, op), 3, inspect.currentframe()
    while frame is not None and nearest > 0:
        if (distance := _distance(frame.f_code.co_filename)) < nearest:
            best, nearest = Site(frame.f_code.co_filename, frame.f_lineno, op), distance
        frame = frame.f_back
    return best


@functools.cache
def _distance(file: str) -> int:
    """0 for the user's code, 1 for an installed library, and 2 for what is never the cause."""

    def within(*folders: str) -> bool:
        return file.startswith(tuple(os.path.join(folder, "") for folder in folders))

    if within(*torch.__path__, *npu_ops.__path__) or file.startswith(("<frozen", "<npu_ops")):
        return 2
    if within(*site.getsitepackages(), site.getusersitepackages()):
        return 1
    return 2 if within(sysconfig.get_path("stdlib"), sysconfig.get_path("scripts")) else 0
