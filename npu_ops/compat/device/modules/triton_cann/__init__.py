"""triton.language.extra.cann: what triton-ascend adds to Triton's language."""

from npu_ops.compat.device.modules import missing

__getattr__ = missing.attribute_finder(__name__)
