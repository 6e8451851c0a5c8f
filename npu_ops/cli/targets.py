"""Where the commands run each back end."""

import torch

from npu_ops import dispatch
from npu_ops.backends import BACKENDS
from npu_ops.backends.pypto import runtime


def accelerators() -> list[str]:
    """The back ends' device types that this machine has, other than the CPU."""
    dispatch.unusable_reason("torch_npu")  # imports it, which adds torch.npu
    kinds = dict.fromkeys(x.device_type for x in BACKENDS.values() if x.device_type != "cpu")
    return [x for x in kinds if x and hasattr(torch, x) and getattr(torch, x).is_available()]


def is_virtual() -> bool:
    return runtime.is_virtual()


def label(device: str) -> str:
    return "virtual npu" if device == "npu" and is_virtual() else device


def device_for(name: str, simulate: bool) -> str | None:
    """Return a usable back end's own device; or else the CPU, if it may and can be simulated."""
    backend = BACKENDS[name]
    if backend.device_type == "cpu":
        return "cpu"
    for device in accelerators():
        if backend.device_type in (device, None):  # the reference is a device's last fallback
            return device
    return "cpu" if simulate and backend.simulator() else None
