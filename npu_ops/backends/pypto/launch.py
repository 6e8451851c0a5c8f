"""Runs an entry point of kernels/entries.py: on a card, or else in the interpreter."""

import functools
import sys

import torch
from torch import Tensor

from npu_ops.backends.pypto import runtime, simulator
from npu_ops.backends.pypto.runtime import Launch


def run(launch: Launch) -> None:
    device = launch.outputs[0].device
    if device.type == "cpu":
        return simulator.interpret(launch)
    if runtime.is_virtual():
        kernel = functools.partial(_interpret, launch.entry, launch.option)
        sys.modules["torch_npu"].launch_on_host(kernel, launch.inputs, launch.outputs)
        return None
    from npu_ops.backends.pypto.kernels import entries

    with torch.get_device_module(device).device(device):  # PyPTO uses the current one
        getattr(entries, launch.entry)(*launch.inputs, *launch.outputs, launch.option)


def _interpret(entry: str, option: object, inputs: list[Tensor], outputs: list[Tensor]) -> None:
    simulator.interpret(Launch(entry, tuple(inputs), tuple(outputs), option))
