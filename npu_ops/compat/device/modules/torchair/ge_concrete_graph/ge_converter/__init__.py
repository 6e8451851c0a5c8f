"""Converters from torch's operators to the graph engine's."""

from npu_ops.compat.device.modules import missing

__getattr__ = missing.attribute_finder(__name__)
