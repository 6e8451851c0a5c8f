"""The tables of measured results, and of the machines that they come from."""

from collections.abc import Collection

from npu_ops.bench.results import Result, duration

from docgen import measurements
from docgen.tables import table

_DETAILS = {
    "instruction set": "instruction set",
    "compiler": "compiler",
    "torch": "torch",
    "numpy": "NumPy",
    "seconds": "`--seconds`",
}


def machines() -> str:
    rows = [
        (
            f"[{measurements.machine_name(stem)}](results/{stem}.json)",
            report["machine"].get("gpu") or report["machine"].get("cpu", ""),
            *(report["machine"].get(key, "") for key in _DETAILS),
        )
        for stem, report in measurements.reports().items()
    ]
    return table(("machine", "processor", *_DETAILS.values()), rows)


def results(backend: str, *ops: str) -> str:
    return "\n".join(f"### `{op}`\n\n{_table(backend, op)}" for op in ops)


def other_results(shown: Collection[str], backend: str) -> str:
    """The suites that the page has no section for, so that no result is left out."""
    ops = {x.op: None for x in measurements.everything() if x.backend == backend}
    others = [op for op in ops if op not in shown]
    return f"## Other benchmarks\n\n{results(backend, *others)}" if others else ""


def _table(backend: str, op: str) -> str:
    found = [x for x in measurements.everything() if (x.backend, x.op) == (backend, op)]
    if not found:
        return "No result has been recorded yet.\n"
    # The machine with the most cases sets their order.
    machines = [x.machine for x in found]
    order = [x.result.work for x in sorted(found, key=lambda x: -machines.count(x.machine))]
    rows, previous = [], None
    for each in sorted(found, key=lambda x: order.index(x.result.work)):
        work = each.result.work
        rows.append((work * (work != previous), each.machine, *_cells(each.result)))
        previous = work
    header = "case", "machine", "ours", "baseline", "its time", "result", "against the limit"
    return table(header, rows)


def _cells(result: Result) -> tuple[str, ...]:
    figures = [x for x in result.figures if x.name != "microseconds"]  # it repeats our time
    return (
        duration(result.seconds),
        (result.baseline or "").replace("_int_mm", "`_int_mm`"),
        duration(result.baseline_seconds),
        ", ".join(x.text for x in figures if not x.is_against_a_limit),
        ", ".join(x.text for x in figures if x.is_against_a_limit),
    )
