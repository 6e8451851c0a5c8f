"""CANN's Python bindings, which code may import but not call."""

from npu_ops.compat.device.modules import missing

__getattr__ = missing.attribute_finder(__name__)
