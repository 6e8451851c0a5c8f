"""The vendor's graph engine, which SGLang imports and an eager run never uses."""

from npu_ops.compat.device.modules import missing

__getattr__ = missing.attribute_finder(__name__)
