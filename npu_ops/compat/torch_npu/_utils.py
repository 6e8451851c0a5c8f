"""torch_npu.npu.utils, as far as the stand-in has it."""

from npu_ops.backends.ascend.chips import CANN_VERSIONS
from npu_ops.compat.torch_npu import _chip

_PACKAGES = ("CANN", "RUNTIME", "COMPILER", "HCCL", "TOOLKIT", "OPP", "OPP_KERNEL")


def get_cann_version(module: str = "CANN") -> str:
    """The version that was named, or else the newest. A module that is not installed has ""."""
    named = None if _chip.current is None else _chip.current.cann
    return f"{named or CANN_VERSIONS[-1]}.0" if module in _PACKAGES else ""
