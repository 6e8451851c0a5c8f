"""cann-recipes-infer's extension. Importing it defines `torch.ops.custom`."""

from npu_ops.compat.device import registration
from npu_ops.compat.device.modules import missing, torch_npu

# The real one adds its operators to torch_npu too.
for _name, _operator in registration.register("custom").items():
    vars(torch_npu).setdefault(_name, _operator)

__getattr__ = missing.attribute_finder(__name__)
