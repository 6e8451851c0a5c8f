"""Our tiled Ascend kernels. Forced on CPU tensors, they run in PyPTO's interpreter."""

from npu_ops.backends.interface import Backend
from npu_ops.backends.pypto import runtime

BACKEND = Backend(
    name="pypto",
    device_type="npu",
    unusable=runtime.unusable,
    detail=lambda: f"our kernels, pypto {runtime.version()}",
    simulator=runtime.interpreter,
    only_if_forced=runtime.only_if_forced,
)
