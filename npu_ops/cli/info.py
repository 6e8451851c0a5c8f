"""What is installed, and what it runs on."""

import platform
import re
from pathlib import Path

import numpy
import torch

import npu_ops
from npu_ops import dispatch
from npu_ops.backends import BACKENDS
from npu_ops.backends.cpu import extension
from npu_ops.cli.table import print_table


def _cpu_name() -> str:
    """Virtual machines shorten the name, so the model numbers follow it."""
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    numbers = ("cpu family", "model", "CPU implementer", "CPU part")
    details = ", ".join(f"{name} {fields[name]}" for name in numbers if name in fields)
    return f"{fields.get('model name', platform.machine())} ({details})"


def machine() -> dict[str, str]:
    facts = {
        "npu_ops": npu_ops.__version__,
        "torch": str(torch.__version__),
        "numpy": numpy.__version__,
        "python": platform.python_version(),
        "cpu": _cpu_name(),
    }
    if extension.unusable() is None:
        facts["compiler"] = extension.native.compiler.strip()
        facts["instruction set"] = extension.isa_name()
    return facts


def print_facts(facts: dict[str, str]) -> None:
    for name, value in facts.items():
        print(f"{name + ':':<17} {value}")
    print()


def run() -> int:
    usable = ", ".join(extension.USABLE_ISAS) or "none"
    print_facts(machine() | {"usable sets": usable, "threads": str(torch.get_num_threads())})

    backends = []
    for name in dispatch.NAMES:
        if reason := dispatch.why_unusable(name):
            backends.append((name, "no", reason))
        else:
            backend = BACKENDS[name]
            takes = backend.device_type or "any device's"
            backends.append((name, "yes", f"{backend.detail()}; takes {takes} tensors"))
    print_table(("back end", "usable", "why"), backends)
    print()
    ops = [(op, npu_ops.describe_backend(op)) for op in dispatch.OPS]
    print_table(("op", "back end for cpu tensors"), ops)
    return 0
