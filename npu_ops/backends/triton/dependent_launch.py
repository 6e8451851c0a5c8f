"""Lets a short kernel load while the one before it ends, on GPUs that can."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from npu_ops.backends.triton.runtime import gpu_of


def dependent_launch(device: torch.device) -> dict[str, bool]:
    """The launch options of a kernel that starts with `wait_for_previous_kernel`."""
    return dict.fromkeys(("PDL", "launch_pdl"), gpu_of(device).is_hopper)


@triton.jit
def wait_for_previous_kernel(PDL: tl.constexpr) -> None:
    """Call it before touching memory."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()
