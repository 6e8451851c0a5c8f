"""Optional converters for the vendor's graph engine."""

from npu_ops.compat.device.modules import missing

__getattr__ = missing.attribute_finder(__name__)
