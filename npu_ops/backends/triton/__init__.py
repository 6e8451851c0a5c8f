"""Our GPU kernels. Each op's module holds its kernels and their adapter, and imports Triton."""

from npu_ops.backends.cpu import extension
from npu_ops.backends.interface import Backend
from npu_ops.backends.triton import runtime
from npu_ops.backends.triton.launch_cache import LaunchCache

BACKEND = Backend(
    name="triton",
    device_type="cuda",
    unusable=runtime.unusable,
    detail=runtime.detail,
    simulator=runtime.simulator,
    context=runtime.context,
    launch_cache=None if extension.unusable() else LaunchCache,
)
