"""The chip that the stand-in plays, and what its operators share."""

import os
from collections.abc import Collection

import torch
from torch import Tensor

from npu_ops import checks
from npu_ops.chips import Chip
from npu_ops.errors import ParametersInvalid
from npu_ops.limits import why_not

current: Chip | None = None


def enforce(reason: str | None) -> None:
    if reason is not None:
        raise ParametersInvalid(reason)


def require(name: str, value: object, choices: Collection[object]) -> None:
    """Enforce a limit, if a chip is named."""
    if current is not None:
        enforce(current.said(why_not(name, value, choices)))


def require_int32(name: str, value: object) -> None:
    if current is not None and value is not None:
        require(name, checks.as_tensor(name, value).dtype, (torch.int32,))


def has_values(tensor: Tensor) -> bool:
    """Whether it can be read now: it is not being traced, and no device would have to finish."""
    return not torch.compiler.is_compiling() and type(tensor) is Tensor and tensor.is_cpu


def backend() -> str | None:
    """The torch_npu back end calls the stand-in, which must not call it back."""
    return "reference" if os.environ.get("NPU_OPS_BACKEND", "").lower() == "torch_npu" else None
