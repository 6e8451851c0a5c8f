"""Calls into the vendor's operators."""

from npu_ops.backends.interface import Backend
from npu_ops.backends.torch_npu import vendor

BACKEND = Backend(
    name="torch_npu",
    device_type="npu",
    unusable=vendor.unusable,
    detail=lambda: f"the vendor's operators, on {vendor.chip().name}",
    simulator=vendor.stand_in,
)
