"""The device's C++ side: whether it is loaded, its controls, and the chip that it plays."""

from pathlib import Path
from typing import Any

import torch

from npu_ops.backends.ascend.chips import Chip
from npu_ops.compat.torch_npu import _chip

MOST_DEVICES = 16  # kMostCards in csrc/cards.h
controls: Any = torch.ops.npu_ops_device  # see csrc/controls.h
is_loaded = False
device_count = 0
# A library's ops last only as long as it does.
_libraries: list[torch.library.Library] = []


def load(path: Path) -> None:
    global is_loaded
    torch.utils.backend_registration.rename_privateuse1_backend("npu")
    torch.ops.load_library(str(path))
    is_loaded = True


def require(user: str) -> None:
    if not is_loaded:
        raise RuntimeError(
            f"{user} needs the virtual NPU; start the program with `python -m npu_ops run`, "
            "or call npu_ops.compat.install(device=True)"
        )


def configure(named: Chip, devices: int) -> None:
    global device_count
    controls.configure(devices, named.memory)
    _chip.current, device_count = named, devices


def chip() -> Chip:
    assert _chip.current is not None
    return _chip.current


def library(namespace: str) -> torch.library.Library:
    """One that lasts for the process, as the device does."""
    _libraries.append(torch.library.Library(namespace, "FRAGMENT"))
    return _libraries[-1]
