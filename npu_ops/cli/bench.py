"""Runs the benchmarks and prints their results."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from npu_ops import dispatch
from npu_ops._progress import working
from npu_ops.bench import SUITES, gpu, modelled, npu
from npu_ops.bench.results import Figure, Result, duration
from npu_ops.bench.timing import torch_threads
from npu_ops.cli import info, targets
from npu_ops.cli.table import print_table
from npu_ops.errors import BackendUnavailable

BACKENDS = ("cpu", "torch_npu", "pypto", "triton")


class _Suite(NamedTuple):
    op: str
    backend: str
    where: str
    run: Callable[[], Iterator[Result]]

    @property
    def title(self) -> str:
        return self.op if self.backend == "cpu" else f"{self.op} on {self.backend} ({self.where})"


def _cell(figure: Figure) -> str:
    if figure.target is None:
        return figure.text
    target = f"{figure.target:.0%}" if figure.name == "share_of_limit" else f"{figure.target:,}"
    return f"{figure.text} ({'' if figure.met else 'MISSES '}{target})"


def _row(result: Result) -> tuple[str, ...]:
    main = ", ".join(_cell(each) for each in result.figures if not each.is_against_a_limit)
    share = ", ".join(_cell(each) for each in result.figures if each.is_against_a_limit)
    baseline = f"{duration(result.baseline_seconds)} {result.baseline or ''}".strip()
    return result.work, duration(result.seconds), baseline, main, share


def _as_json(suite: _Suite, result: Result) -> dict[str, object]:
    figures = [figure._asdict() | {"met": figure.met} for figure in result.figures]
    labels = {"op": suite.op, "backend": suite.backend, "where": suite.where}
    timed = {"work": result.work, "figures": figures, "seconds": result.seconds}
    return labels | timed | {"peer": result.baseline, "peer_seconds": result.baseline_seconds}


def _suites(backend: str, seconds: float) -> Iterator[_Suite]:
    if backend == "cpu":
        dispatch.choose("topk", "cpu", "cpu")  # raises, with the reason, if the kernels are absent
        for op, suite in SUITES.items():
            yield _Suite(op, backend, "cpu", partial(suite, seconds))
    elif backend == "triton":
        if dispatch.unusable_reason(backend) is None and targets.device_for(
            backend, simulate=False
        ):
            for op, suite in gpu.SUITES.items():
                yield _Suite(op, backend, torch.cuda.get_device_name(), partial(suite, seconds))
    elif dispatch.unusable_reason(backend) is None:
        # The virtual NPU's times would say nothing about a card.
        if (device := targets.device_for(backend, simulate=False)) and not targets.is_virtual():
            for op in npu.CASES:
                yield _Suite(op, backend, device, partial(npu.suite, op, backend, device, seconds))
        if backend == "pypto":
            for op, model in modelled.SUITES.items():
                yield _Suite(op, backend, "cost model", model)


def run(only_op: str | None, only_backend: str | None, as_json: bool, seconds: float) -> int:
    backends = BACKENDS if only_backend is None else [only_backend]
    suites = [each for backend in backends for each in _suites(backend, seconds)]
    results: dict[_Suite, list[Result]] = {
        each: [] for each in suites if only_op in (None, each.op)
    }
    if not results:
        reason = (
            dispatch.unusable_reason(backends[0]) or "it has none without a device, or for this op"
        )
        raise BackendUnavailable(f"the {only_backend} back end cannot run a benchmark: {reason}")
    machine = info.machine() | {"seconds": f"{seconds:g}"}
    with torch_threads(1):
        for number, (suite, found) in enumerate(results.items(), 1):
            with working(f"Timing {suite.title}, {number} of {len(results)}") as at_step:
                for result in suite.run():
                    found.append(result)
                    at_step(f"finished {result.work}")

    if as_json:
        rows = [_as_json(suite, result) for suite, found in results.items() for result in found]
        print(json.dumps({"machine": machine, "results": rows}, indent=2))
        return 0
    info.print_details(machine)
    print("One thread unless stated. Targets are in brackets.")
    for suite, found in results.items():
        print(f"\n{suite.title}\n")
        print_table(
            ("work", "ours", "baseline", "result", "against the limit"), list(map(_row, found))
        )
    return 0
