"""The folder of torchair's options."""

from npu_ops.compat.device.modules import missing

__getattr__ = missing.attribute_finder(__name__)
