"""The private names of torch_npu's extension that serving stacks use."""

from torch import Tensor

from npu_ops.compat.device import capture
from npu_ops.compat.device.modules import missing

_NPUTaskGroupHandle = capture.Ops


def _weak_ref_tensor(tensor: Tensor) -> Tensor:
    """A view that does not own its memory on a card. Here it does, so it can never dangle."""
    return tensor.detach()


__getattr__ = missing.attribute_finder(__name__)
