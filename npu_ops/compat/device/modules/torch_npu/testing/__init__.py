"""What the vendor's own tests import."""

from npu_ops.compat.device.modules import missing

__getattr__ = missing.attribute_finder(__name__)
