"""The simulator's process, and all that we use of PyPTO's private names and output files.

It runs job.pt in the working directory, and leaves result.pt there.
"""

import collections
import csv
import ctypes
import importlib
import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from npu_ops.backends.pypto.kernels import pypto
from npu_ops.backends.pypto.runtime import Launch

_LAST_PASS = "CodegenPreproc"


def interpret(kernel: Any, launch: Launch, calculator: Path, compile_too: bool) -> list[Tensor]:
    stage = pypto.CompStage.EXECUTE_GRAPH if compile_too else pypto.CompStage.TENSOR_GRAPH
    _verify(kernel, launch, calculator, stage, [])
    results = []
    for index, like in enumerate(launch.outputs, len(launch.inputs)):
        dump = _output(f"verify_*/tensor_graph/tensor_graph~{index}~[0-9]*.data").read_bytes()
        results.append(torch.frombuffer(bytearray(dump), dtype=like.dtype).view(like.shape))
    return results


def compare_compiled(kernel: Any, launch: Launch, calculator: Path) -> dict[str, int]:
    _verify(kernel, launch, calculator, pypto.CompStage.EXECUTE_GRAPH, [_LAST_PASS])
    ctypes.CDLL(None).fflush(None)  # PyPTO leaves the report open
    with _output("verify_*/verify_result_brief.csv").open(newline="") as report:
        rows = [row for row in csv.DictReader(report) if _LAST_PASS in row["passName"]]
    return dict(collections.Counter(row["verifyResult"] for row in rows))


def cost(kernel: Any, launch: Launch) -> tuple[int, list[tuple[int, str, int, int, bool]]]:
    kernel(*launch.inputs, *launch.outputs, launch.option)
    report = _output("CostModelSimulationOutput/_simulate.stat.report.txt").read_text()
    graph = json.loads(_output("tmp_topo_json.json").read_text())
    nodes = {(node["seqNo"], node["taskId"]): node for node in graph}
    tasks = []
    for core in json.loads(_output("CostModelSimulationOutput/_simulate.swim.json").read_text()):
        for task in core["tasks"] if core["coreType"] != "HUB" else ():
            node = nodes[task["seqNo"], task["taskId"]]
            times = task["execStart"], task["execEnd"]
            tasks.append((node["rootIndex"], core["coreType"], *times, bool(node["successors"])))
    return int(re.findall(r"Total Cycles\.*: *(\d+)", report)[0]), tasks


def _verify(kernel: Any, launch: Launch, calculator: Path, stage: Any, passes: list[str]) -> None:
    """PyPTO interprets only to compare with given results, and then dumps its own."""
    ctypes.CDLL(str(calculator), mode=ctypes.RTLD_GLOBAL)
    pypto.set_verify_options(enable_pass_verify=True, pass_verify_pass_filter=passes)
    pypto.set_host_options(compile_stage=stage)
    tensors = [*launch.inputs, *launch.outputs]
    dummies = [None] * len(launch.inputs) + [output.clone() for output in launch.outputs]
    # Left alone, it would build the calculator again, and see zeros for every input.
    kernel._setup_verify_data = lambda _: pypto.set_verify_golden_data(tensors, dummies)
    kernel(*tensors, launch.option)


def _output(pattern: str) -> Path:
    [path] = Path("output").glob(f"*/{pattern}")
    return path


if __name__ == "__main__":
    action, module, job, arguments = torch.load("job.pt", weights_only=False)
    entry = getattr(importlib.import_module(module), job.entry)
    torch.save(globals()[action](entry, job, *arguments), "result.pt")
