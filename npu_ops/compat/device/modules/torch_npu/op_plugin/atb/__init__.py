"""The loader of the vendor's ATB library."""

from npu_ops.compat.device.modules import missing

__getattr__ = missing.attribute_finder(__name__)
