"""PyPTO with no device: real results from its interpreter, and cycles from its cost model.

Each run has a process and a folder of its own. PyPTO keeps global state, writes files, and can
abort on a tiling that it dislikes.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch

from npu_ops.backends.pypto import calculator
from npu_ops.backends.pypto.runtime import Launch
from npu_ops.errors import BackendUnavailable

ENTRIES = "npu_ops.backends.pypto.kernels.entries"
_LOG_LINES = 6
# What has passed the compiler, whose verdict does not depend on an axis that is dynamic.
_compiled: set[object] = set()


class Task(NamedTuple):
    """A piece of the kernel, as the cost model scheduled it on a core."""

    loop: int  # the same for all tasks of one loop's body
    core: str  # "AIC" for cube, "AIV" for vector
    start: int
    end: int
    awaited: bool  # whether another task waits for it


class Cost(NamedTuple):
    cycles: int
    tasks: list[Task]


_costs: ContextVar[list[Cost] | None] = ContextVar("costs", default=None)


def interpret(launch: Launch) -> None:
    """Fill the outputs. A kernel that does not fit the chip's buffers raises."""
    key = ENTRIES, launch.form
    results = _run("interpret", launch, calculator.library(), key not in _compiled)
    _compiled.add(key)
    if (costs := _costs.get()) is not None:
        cycles, tasks = _run("cost", launch)
        costs.append(Cost(cycles, [Task(*task) for task in tasks]))
    for output, result in zip(launch.outputs, results, strict=True):
        output.detach().copy_(result)


def compare_compiled(launch: Launch) -> dict[str, int]:
    """Interpret each loop body before and after compilation, and count the verdicts."""
    verdicts: dict[str, int] = _run("compare_compiled", launch, calculator.library())
    return verdicts


@contextmanager
def costing() -> Iterator[list[Cost]]:
    """List the modelled cost, on an A2 chip, of each launch that is interpreted meanwhile."""
    costs: list[Cost] = []
    token = _costs.set(costs)
    try:
        yield costs
    finally:
        _costs.reset(token)


def _run(action: str, launch: Launch, *arguments: object) -> Any:
    with tempfile.TemporaryDirectory(prefix="npu_ops-") as name:
        folder = Path(name)
        # A view would be saved with all the memory behind it.
        inputs, outputs = (tuple(x.detach().clone() for x in side) for side in launch[1:3])
        job = action, ENTRIES, launch._replace(inputs=inputs, outputs=outputs), arguments
        torch.save(job, folder / "job.pt")
        # The cost model runs python3 to draw charts, which can take longer than the model does.
        (folder / "python3").write_text("#!/bin/sh\n")
        (folder / "python3").chmod(0o700)
        settings = {
            "PATH": os.pathsep.join([name, *os.get_exec_path()]),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
            "HOME": name,  # PyPTO keeps files there
            "ASCEND_HOME_PATH": "",
            "ASCEND_PROCESS_LOG_PATH": str(folder / "logs"),
            "TILE_FWK_OUTPUT_DIR": str(folder / "output"),
        }
        environment = {name: value for name, value in (os.environ | settings).items() if value}
        command = [sys.executable, "-m", "npu_ops.backends.pypto.hooks"]
        done = subprocess.run(
            command, cwd=folder, env=environment, capture_output=True, errors="replace"
        )
        if done.returncode != 0:
            raise BackendUnavailable(f"PyPTO refused {launch.entry}: {_reason(folder, done)}")
        return torch.load(folder / "result.pt")


def _reason(folder: Path, done: subprocess.CompletedProcess[str]) -> str:
    """The exception says only that a pass failed; the cause is in the logs."""
    logs = "".join(log.read_text(errors="replace") for log in sorted(folder.glob("logs/**/*.log")))
    lines = re.findall(r"^\[ERROR\].*?\]:(?:\[.*?\]:)?(.*)", logs, re.MULTILINE)
    lines = [line for line in lines if "data view list" not in line][:_LOG_LINES]  # of our dummies
    lines += re.findall(r"^[\w.]*Error: .*(?:\n(?!lib|Traceback).+)?", done.stderr, re.MULTILINE)[
        :1
    ]
    return " ".join(" ".join(lines).split()) or f"exit status {done.returncode}"
