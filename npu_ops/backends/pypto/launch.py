"""Runs an entry point of kernels/entries.py: on an NPU, or for CPU tensors in the interpreter."""

import torch

from npu_ops.backends.pypto import simulator
from npu_ops.backends.pypto.runtime import Launch


def run(launch: Launch) -> None:
    device = launch.outputs[0].device
    if device.type == "cpu":
        return simulator.interpret(launch)
    from npu_ops.backends.pypto.kernels import entries

    with torch.get_device_module(device).device(device):  # PyPTO uses the current one
        getattr(entries, launch.entry)(*launch.inputs, *launch.outputs, launch.option)
