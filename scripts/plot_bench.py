"""Draws the speed-ups that have a target, from the output of `python -m npu_ops bench --json`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("picture", type=Path)
parser.add_argument("runs", type=Path, nargs="+")
options = parser.parse_args()
runs = [json.loads(path.read_text("utf-8")) for path in options.runs]

panels = []
for run in runs:
    by_op: dict[str, list[tuple[float, float]]] = {}
    for result in run["results"]:
        for figure in result["figures"]:
            if figure["name"] == "speedup" and figure["target"]:
                by_op.setdefault(result["op"], []).append((figure["value"], figure["target"]))
    panels.append(by_op)

heights = [len(by_op) + 1 for by_op in panels]
picture = Figure(figsize=(8, 1 + 0.27 * sum(heights)), layout="constrained")
grid = picture.subplots(len(runs), sharex=True, squeeze=False, height_ratios=heights)
for axes, run, by_op in zip(grid[:, 0], runs, panels, strict=True):
    for row, cases in enumerate(by_op.values()):
        for value, target in cases:
            axes.plot(
                value,
                row,
                "o" if value >= target else "X",
                color="C0" if value >= target else "C3",
                alpha=0.7,
            )
    axes.set_yticks(range(len(by_op)), list(by_op))
    axes.set(xscale="log", ylim=(len(by_op) - 0.5, -0.5))
    axes.set_title(run["machine"].get("gpu", run["machine"]["cpu"]), loc="left")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(alpha=0.3)
ticks = [0.8, 1, 1.5, 2, 3, 5, 7]
axes.set_xticks(ticks, [f"{tick}x" for tick in ticks])
axes.minorticks_off()
axes.set_xlabel("speed-up over the baseline in each case; a cross misses its target")
picture.savefig(options.picture, dpi=90)
