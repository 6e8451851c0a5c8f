"""Adapters to the C++ kernels in csrc."""

from npu_ops.backends.cpu import extension
from npu_ops.backends.cpu.launch_cache import LaunchCache
from npu_ops.backends.interface import Backend

BACKEND = Backend(
    name="cpu",
    device_type="cpu",
    unusable=extension.unusable,
    detail=lambda: f"C++ kernels, {extension.isa_name()}",
    checks_values=True,
    context=None,
    launch_cache=LaunchCache,
)
