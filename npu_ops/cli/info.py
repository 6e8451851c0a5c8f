"""What is installed, and what it runs on."""

import platform
import re
import sys
from pathlib import Path

import numpy
import torch

import npu_ops
from npu_ops import dispatch
from npu_ops._core.op import OPS
from npu_ops.backends import BACKENDS
from npu_ops.backends.cpu import extension
from npu_ops.cli import targets
from npu_ops.cli.table import print_table
from npu_ops.errors import BackendUnavailable


def _cpu_name() -> str:
    """Virtual machines shorten the name, so the model numbers follow it."""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    numbers = ("cpu family", "model", "CPU implementer", "CPU part")
    details = ", ".join(f"{name} {fields[name]}" for name in numbers if name in fields)
    return f"{fields.get('model name', platform.machine())} ({details})"


def machine() -> dict[str, str]:
    details = {
        "npu_ops": npu_ops.__version__,
        "torch": str(torch.__version__),
        "numpy": numpy.__version__,
        "python": platform.python_version(),
        "cpu": _cpu_name(),
    }
    if extension.unusable() is None:
        details["compiler"] = extension.native.compiler.strip()
        details["instruction set"] = extension.isa_name()
    if "cuda" in targets.accelerators():
        details["gpu"] = torch.cuda.get_device_name()
    if "npu" in targets.accelerators():
        details[targets.label("npu")] = vars(torch)["npu"].get_device_name()
        details["torch_npu"] = sys.modules["torch_npu"].__version__
    return details


def print_details(details: dict[str, str]) -> None:
    for name, value in details.items():
        print(f"{name + ':':<17} {value}")
    print()


def _chosen(op: str, device: str) -> str:
    try:
        return npu_ops.describe_backend(op, device)
    except BackendUnavailable as error:
        return f"none, under NPU_OPS_BACKEND: {error}"


def run() -> int:
    usable = ", ".join(extension.USABLE_ISAS) or "none"
    print_details(machine() | {"usable sets": usable, "threads": str(torch.get_num_threads())})

    backends = []
    for name in dispatch.NAMES:
        if reason := dispatch.unusable_reason(name):
            backends.append((name, "no", reason))
        else:
            backend = BACKENDS[name]
            takes = backend.device_type or "any device's"
            why = f"{backend.detail()}; takes {takes} tensors"
            if simulator := backend.simulator():
                why += f", or if forced cpu ones, in the {simulator}"
            backends.append((name, "yes", why))
    print_table(("back end", "usable", "why"), backends)
    print()
    devices = "cpu", *targets.accelerators()
    ops = [(op, *(_chosen(op, each) for each in devices)) for op in OPS]
    print_table(("op", *(f"back end for {each} tensors" for each in devices)), ops)
    return 0
