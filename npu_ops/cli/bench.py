"""Runs the benchmarks and prints their results."""

import json
import sys

from npu_ops import dispatch
from npu_ops.bench import SUITES
from npu_ops.bench.results import Figure, Result
from npu_ops.bench.timing import torch_threads
from npu_ops.cli import info
from npu_ops.cli.table import print_table

_FORMS = {
    "speedup": "{:.2f}x",
    "share_of_limit": "{:.1%}",
    "bytes_per_key": "{:.1f} B/key",
    "times_a_copy": "{:.2f}x a copy",
    "share_of_all_live": "{:.2f} of the peer, less zero fill",
}
_BESIDE_A_LIMIT = ("share_of_limit", "times_a_copy")


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def _cell(figure: Figure) -> str:
    text = _FORMS[figure.name].format(figure.value)
    if figure.target is None:
        return text
    target = f"{figure.target:.0%}" if figure.name == "share_of_limit" else f"{figure.target:g}"
    return f"{text} ({'' if figure.met else 'MISSES '}{target})"


def _row(result: Result) -> tuple[str, ...]:
    main = ", ".join(_cell(each) for each in result.figures if each.name not in _BESIDE_A_LIMIT)
    share = ", ".join(_cell(each) for each in result.figures if each.name in _BESIDE_A_LIMIT)
    peer = f"{_duration(result.peer_seconds)} {result.peer or ''}".strip()
    return result.work, _duration(result.seconds), peer, main, share


def _as_json(op: str, result: Result) -> dict[str, object]:
    figures = [figure._asdict() | {"met": figure.met} for figure in result.figures]
    return {"op": op, **result._asdict(), "figures": figures}


def run(only: str | None, as_json: bool, seconds: float) -> int:
    results: dict[str, list[Result]] = {op: [] for op in SUITES if only in (None, op)}
    machine = info.machine()
    with torch_threads(1):
        for op, found in results.items():
            dispatch.choose(op, "cpu", "cpu")  # raises, with the reason, if the kernels are absent
            for result in SUITES[op](seconds):
                print(f"measured {op}: {result.work}", file=sys.stderr)
                found.append(result)

    if as_json:
        rows = [_as_json(op, result) for op, found in results.items() for result in found]
        print(json.dumps({"machine": machine, "results": rows}, indent=2))
        return 0
    info.print_facts(machine)
    print("One thread unless stated. Targets are in brackets.")
    for op, found in results.items():
        print(f"\n{op}\n")
        print_table(("work", "ours", "peer", "result", "beside the limit"), list(map(_row, found)))
    return 0
