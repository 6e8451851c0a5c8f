"""Reads docs/performance/results, whose files come from `python -m npu_ops bench --json`."""

import json
from typing import NamedTuple

from npu_ops.bench.results import Figure, Result

from docgen import ROOT

FOLDER = ROOT / "docs/performance/results"
# Baselines that are our own code, and so say nothing about an alternative.
_OURSELVES = ("ours", "one rank")


class Measurement(NamedTuple):
    machine: str
    backend: str
    op: str
    result: Result

    @property
    def speedup(self) -> float | None:
        return next((x.value for x in self.result.figures if x.name == "speedup"), None)


def reports() -> dict[str, dict]:
    """By file name, without its suffix."""
    paths = sorted(FOLDER.glob("*.json"), key=lambda path: ("forced" in path.stem, path.stem))
    return {path.stem: json.loads(path.read_text("utf-8")) for path in paths}


def machine_name(stem: str) -> str:
    return stem.replace("-", " ")


def everything() -> list[Measurement]:
    return [
        Measurement(machine_name(stem), row["backend"], row["op"], _result(row))
        for stem, report in reports().items()
        for row in report["results"]
    ]


def _result(row: dict) -> Result:
    figures = [Figure(each["name"], each["value"]) for each in row["figures"]]
    return Result(row["work"], figures, row["seconds"], row["peer"], row["peer_seconds"])


def against_the_fastest() -> list[Measurement]:
    """For each case on each machine, its comparison with the fastest alternative."""
    cases: dict[tuple[str, ...], Measurement] = {}
    for each in everything():
        if each.speedup and not (each.result.baseline or "").startswith(_OURSELVES):
            case = each.machine, each.backend, each.op, each.result.work
            cases[case] = min(each, cases.get(case, each), key=lambda x: x.speedup)
    return list(cases.values())
