"""Additions to torch_npu, of which only transfer_to_npu is here."""

from npu_ops.compat.device.modules import missing

__getattr__ = missing.attribute_finder(__name__)
