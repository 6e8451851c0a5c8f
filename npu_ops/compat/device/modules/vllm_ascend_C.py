"""vllm-ascend's extension. Importing it defines `torch.ops._C_ascend`."""

from npu_ops.compat.device import registration
from npu_ops.compat.device.modules import missing

registration.register("_C_ascend")

__getattr__ = missing.attribute_finder(__name__)
