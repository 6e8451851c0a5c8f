"""Calls into the vendor's operators."""

from npu_ops.backends.interface import Backend
from npu_ops.backends.torch_npu import vendor

BACKEND = Backend(
    name="torch_npu",
    device_type="npu",
    unusable=vendor.unusable,
    detail=vendor.detail,
    simulator=vendor.stand_in,
)
