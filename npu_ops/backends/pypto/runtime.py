"""Whether PyPTO can run here, and the form in which it is given work."""

import functools
import os
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from npu_ops._core import settings
from npu_ops.backends.ascend.chips import CHIPS

VERSION = "0.2.0"  # the one that we can interpret with, as hooks.py uses private names
# The CANN releases that each pypto pairs with. From 9.1 on, CANN brings its own.
_CANN_OF = {VERSION: ("9.0",), "0.2.1": ("9.1", "9.2")}
_CHIPS = ("A2", "A3")  # they have the same cores, the only ones whose passes we can run
LARGEST_TENSOR = 2**31 - 1


class Launch(NamedTuple):
    entry: str
    inputs: tuple[Tensor, ...]  # contiguous, like the outputs
    outputs: tuple[Tensor, ...]
    option: object  # fixed at compilation

    @property
    def form(self) -> object:
        """Equal for launches that get the same verdict from the compiler."""
        tensors = (*self.inputs, *self.outputs)
        return self.entry, tuple((x.dtype, x.shape[1:]) for x in tensors), self.option


@functools.cache
def version() -> str | None:
    try:
        return metadata.version("pypto")
    except metadata.PackageNotFoundError:
        return None


def unusable() -> str | None:
    if (found := version()) is None:
        return "pypto is not installed; the extra `pypto` brings it"
    return None if found in _CANN_OF else f"it needs pypto {' or '.join(_CANN_OF)}, not {found}"


def interpreter() -> str | None:
    return "interpreter" if version() == VERSION else None


def is_virtual() -> bool:
    """Whether `npu` tensors are the virtual NPU's, which only the interpreter can serve."""
    return getattr(sys.modules.get("torch_npu"), "IS_VIRTUAL", False)


def only_if_forced() -> str | None:
    if is_virtual() and not settings.flag("NPU_OPS_INTERPRET"):
        return "its interpreter takes seconds a launch; NPU_OPS_INTERPRET=1 allows that"
    return None


def unsupported_device(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None
    npu = sys.modules["torch_npu"].npu
    if not any(npu.get_soc_version() in CHIPS[name].soc_versions for name in _CHIPS):
        return f"its kernels are for {' and '.join(_CHIPS)}"
    if is_virtual():
        return None if interpreter() else f"only pypto {VERSION} can be interpreted"
    try:
        cann = npu.utils.get_cann_version()
    except AttributeError:  # an old torch_npu
        cann = ""
    folders = os.environ.get("ASCEND_HOME_PATH"), os.environ.get("PTO_TILE_LIB_CODE_PATH")
    return _unsupported_toolkit(version() or VERSION, cann, *folders)


@functools.cache
def _unsupported_toolkit(
    pypto: str, cann: str, home: str | None, tile_library: str | None
) -> str | None:
    if not home:  # PyPTO would run its cost model and leave the outputs unwritten
        return "ASCEND_HOME_PATH is not set; source CANN's set_env.sh"
    if ".".join(re.findall(r"\d+", cann)[:2]) not in _CANN_OF[pypto]:
        paired = f"pypto {pypto} pairs with CANN {' or '.join(_CANN_OF[pypto])}"
        return f"{paired}, not {cann or 'an unknown one'}; from 9.1 on, CANN brings its own pypto"
    headers = Path(home if tile_library is None else tile_library, "include", "pto")
    if not headers.is_dir():
        return f"PTO-ISA's headers are not in {headers}; see PTO_TILE_LIB_CODE_PATH"
    return None
