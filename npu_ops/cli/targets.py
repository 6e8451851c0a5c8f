"""Where the commands run each back end."""

import torch

from npu_ops import dispatch
from npu_ops.backends import BACKENDS


def npu_present() -> bool:
    dispatch.why_unusable("torch_npu")  # imports it, which adds torch.npu
    npu = getattr(torch, "npu", None)
    return npu is not None and bool(npu.is_available())


def device_for(name: str, simulate: bool) -> str | None:
    """Return a usable back end's own device; or else the CPU, if it may and can be simulated."""
    backend = BACKENDS[name]
    if backend.device_type == "cpu":
        return "cpu"
    if npu_present():
        return "npu"  # for the reference too, which is a device's last fallback
    return "cpu" if simulate and backend.simulator() else None
