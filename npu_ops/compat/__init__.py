"""Other libraries' signatures over our ops, so that their users' code runs on any device."""

from npu_ops.compat import deep_gemm, flash_mla, torch_npu
from npu_ops.compat.device.tracing import trace
from npu_ops.compat.installation import install, uninstall

__all__ = ["deep_gemm", "flash_mla", "install", "torch_npu", "trace", "uninstall"]
