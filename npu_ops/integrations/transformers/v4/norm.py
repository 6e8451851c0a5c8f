"""The RMS norms of a V4 attention, in few ops: a decode step runs each from cold caches."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from npu_ops.integrations.transformers import attachments


def normalised(norm: Any, x: Tensor, heads_first: bool = False) -> Tensor:
    """Return a contiguous tensor of our own, which rope may rotate in place."""
    if not (attachments.is_stock(norm) and type(norm).__name__.startswith("DeepseekV4")):
        out: Tensor = norm(x.transpose(1, 2)).transpose(1, 2) if heads_first else norm(x)
        return out.clone(memory_format=torch.contiguous_format)
    gain, eps, width = getattr(norm, "weight", None), norm.variance_epsilon, x.shape[-1]
    if not x.is_cpu:
        wide = x if gain is None else x.to(gain.dtype)
        return rms_norm(wide, (width,), gain, eps).to(x.dtype)
    # On a CPU, rms_norm is twice as many ops, and several copies of the input.
    size = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    out = x * _scalar(eps).addcmul(size, size, value=1 / width).rsqrt_()
    out = out if gain is None else out.mul_(gain)
    return out if out.dtype == x.dtype else out.to(x.dtype)


@cache
def _scalar(value: float) -> Tensor:
    """An op that is given a Python number first makes such a tensor."""
    return torch.tensor(value, dtype=torch.float32, device="cpu")
