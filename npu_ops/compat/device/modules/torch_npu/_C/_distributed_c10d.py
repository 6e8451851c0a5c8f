"""Where torch_npu keeps its process group."""

from npu_ops.compat.device import hccl
from npu_ops.compat.device.modules import missing

ProcessGroupHCCL = hccl.ProcessGroupHCCL

__getattr__ = missing.attribute_finder(__name__)
