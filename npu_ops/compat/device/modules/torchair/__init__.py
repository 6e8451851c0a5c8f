"""The vendor's compiler back end. It is not emulated, but eager code may use its hints."""

from npu_ops.compat.device.modules import missing

CompilerConfig = missing.not_emulated("torchair.CompilerConfig")
get_npu_backend = missing.not_emulated("torchair.get_npu_backend")

__getattr__ = missing.attribute_finder(__name__)
