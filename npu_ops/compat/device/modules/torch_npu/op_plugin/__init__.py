"""The vendor's operator library, as far as code imports it."""

from npu_ops.compat.device.modules import missing

__getattr__ = missing.attribute_finder(__name__)
