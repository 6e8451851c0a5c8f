"""cann-recipes-infer's PyPTO extension. Importing it defines `torch.ops.custom_pypto`."""

from npu_ops.compat.device import registration
from npu_ops.compat.device.modules import missing

registration.register("custom_pypto")

__getattr__ = missing.attribute_finder(__name__)
