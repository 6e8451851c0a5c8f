"""Whether PyPTO can run here, and the form in which it is given work."""

import functools
import os
import sys
from importlib import metadata
from typing import NamedTuple

import torch
from torch import Tensor

VERSION = "0.2.0"  # hooks.py uses private names
LARGEST_TENSOR = 2**31 - 1


class Launch(NamedTuple):
    entry: str
    inputs: tuple[Tensor, ...]  # contiguous, like the outputs
    outputs: tuple[Tensor, ...]
    option: object  # fixed at compilation


@functools.cache
def unusable() -> str | None:
    try:
        version = metadata.version("pypto")
    except metadata.PackageNotFoundError:
        return "pypto is not installed; the extra `pypto` brings it"
    return None if version == VERSION else f"it needs pypto {VERSION}, not {version}"


def is_virtual() -> bool:
    """Whether `npu` tensors are the virtual NPU's, which only the interpreter can serve."""
    return getattr(sys.modules.get("torch_npu"), "IS_VIRTUAL", False)


def unsupported_device(device: torch.device) -> str | None:
    # Without it, PyPTO would run its cost model and leave the outputs unwritten.
    if device.type != "cpu" and not (is_virtual() or os.environ.get("ASCEND_HOME_PATH")):
        return "ASCEND_HOME_PATH is not set; source CANN's set_env.sh"
    return None
