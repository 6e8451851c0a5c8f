"""CANN's runtime calls, which take a card's addresses."""

from npu_ops.compat.device.modules import missing

memcpy = missing.not_emulated("acl.rt.memcpy")

__getattr__ = missing.attribute_finder(__name__)
