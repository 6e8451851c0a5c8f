"""torch.mm with `out_dtype`, which torch_npu has and torch's CPU kernels lack."""

import torch
from torch import Tensor

from npu_ops.compat.device import native


def register() -> None:
    native.library("aten").impl("mm.dtype", _mm, "CPU")


def _mm(left: Tensor, right: Tensor, out_dtype: torch.dtype) -> Tensor:
    if not native.controls.inside_kernel():
        raise NotImplementedError("aten::mm.dtype: expected npu tensors, got cpu ones")
    if right.dtype != left.dtype or out_dtype not in (left.dtype, torch.float32):
        raise RuntimeError(
            "aten::mm.dtype: expected inputs of one dtype, and a result of that dtype or float32, "
            f"got {left.dtype}, {right.dtype} and {out_dtype}"
        )
    return torch.mm(left.float(), right.float()).to(out_dtype)
