"""The vendor's compiler back end: its hints to eager code, and its eager mode."""

from npu_ops.compat.device.modules import missing
from npu_ops.compat.device.modules.torchair.compiler import (
    CompilerConfig,
    get_npu_backend,
    register_replacement,
)

__all__ = ["CompilerConfig", "get_npu_backend", "register_replacement"]
__getattr__ = missing.attribute_finder(__name__)
