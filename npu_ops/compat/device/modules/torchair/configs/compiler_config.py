"""Where torchair keeps its compiler's options."""

from npu_ops.compat.device.modules import missing
from npu_ops.compat.device.modules.torchair.compiler import CompilerConfig

__all__ = ["CompilerConfig"]
__getattr__ = missing.attribute_finder(__name__)
