"""The vendor's operators, emulated on CPU tensors. Importing a module declares its operators."""

from npu_ops.compat.device.operators import stand_in  # noqa: F401
from npu_ops.compat.device.operators.declaration import OPERATORS, Operator

__all__ = ["OPERATORS", "Operator"]
