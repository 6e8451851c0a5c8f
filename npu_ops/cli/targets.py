"""Where the commands run each back end."""

import torch

from npu_ops import dispatch
from npu_ops.backends import BACKENDS


def accelerators() -> list[str]:
    """The device types that this machine has, beside the CPU."""
    dispatch.why_unusable("torch_npu")  # imports it, which adds torch.npu
    modules = {name: getattr(torch, name, None) for name in ("npu", "cuda")}
    return [
        name for name, module in modules.items() if module is not None and module.is_available()
    ]


def device_for(name: str, simulate: bool) -> str | None:
    """Return a usable back end's own device; or else the CPU, if it may and can be simulated."""
    backend = BACKENDS[name]
    if backend.device_type == "cpu":
        return "cpu"
    for device in accelerators():
        if backend.device_type in (device, None):  # the reference is a device's last fallback
            return device
    return "cpu" if simulate and backend.simulator() else None
