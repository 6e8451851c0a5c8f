"""torch_npu on the virtual NPU. Its operators are added when the device starts."""

import torch

from npu_ops.compat import torch_npu as _stand_in
from npu_ops.compat.device import host_kernels, storage_format
from npu_ops.compat.device.modules import missing
from npu_ops.compat.device.modules.torch_npu import atb, npu

__all__ = ["atb", "npu"]
__version__ = _stand_in.__version__

# Not the vendor's: our own back ends look for these two.
IS_VIRTUAL = True
launch_on_host = host_kernels.launch

Format = storage_format.Format
get_npu_format = storage_format.get_npu_format
npu_fusion_attention = missing.not_emulated("torch_npu.npu_fusion_attention")  # for transformers
# The vendor's dtype constants, such as hifloat8.
globals().update({name: value for name, value in vars(_stand_in).items() if type(value) is int})


def npu_dtype_cast(self: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(dtype, torch.dtype):
        raise NotImplementedError(f"the virtual NPU does not emulate npu_dtype_cast to {dtype!r}")
    return self.to(dtype)


def _apply_all_patches() -> None:
    """SGLang asks for torch_npu's changes to torch again. Ours were made as the device started."""


def _autoload() -> None:
    """torch calls this where the real torch_npu is installed too."""


__getattr__ = missing.attribute_finder(__name__)
