"""The operators of the vendor's ATB library. They are added when the device starts."""

from npu_ops.compat.device.modules import missing

__getattr__ = missing.attribute_finder(__name__)
