"""Linear attention for Ascend. vllm-ascend imports it for other models, and ours never call it."""

from npu_ops.compat.device.modules import missing

__getattr__ = missing.attribute_finder(__name__)
