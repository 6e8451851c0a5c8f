"""The vendor's back end for torch.compile's Inductor, which code may import but not use."""

from npu_ops.compat.device.modules import missing

__getattr__ = missing.attribute_finder(__name__)
