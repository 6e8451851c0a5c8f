"""The private names of torch_npu's extension that serving stacks use."""

from torch import Tensor

from npu_ops.compat.device import capture
from npu_ops.compat.device.modules import missing
from npu_ops.compat.device.modules.torch_npu.npu import options

_NPUTaskGroupHandle = capture.Ops


def _npu_getOption(name: str) -> bytes:
    if name != "ALLOW_INTERNAL_FORMAT":
        raise NotImplementedError(f"the virtual NPU does not emulate the option {name}")
    return b"enable" if options.config.allow_internal_format else b"disable"


def _weak_ref_tensor(tensor: Tensor) -> Tensor:
    """A view that does not own its memory on a card. Here it does, so it can never dangle."""
    return tensor.detach()


__getattr__ = missing.attribute_finder(__name__)
