"""Which cards there are, and which one is current."""

from dataclasses import dataclass
from typing import Any

import torch

from npu_ops.compat.device import native
from npu_ops.compat.device.modules import missing
from npu_ops.compat.torch_npu import npu as _stand_in

Device = torch.device | str | int | None
DEVICE_TYPES = {"npu"}  # transfer_to_npu adds "cuda"
# Cube cores, and MiB of L2 cache: hicann/runtime, src/platform/platform_config.
_HARDWARE = {"A2": (24, 192), "A3": (24, 192), "A5": (28, 128)}

get_soc_version = _stand_in.get_soc_version
get_cann_version = _stand_in.utils.get_cann_version
# Bound now, because vllm-ascend points torch.accelerator's functions at torch.npu's.
_synchronize = torch.accelerator.synchronize
_current_index = torch.accelerator.current_device_index
_set_index = torch.accelerator.set_device_index


def index_of(device: Device) -> int:
    """None, "npu" and a negative number mean the current card."""
    if isinstance(device, str | torch.device):
        device = torch.device(device)
        if device.type not in DEVICE_TYPES:
            raise ValueError(f"device: expected an npu device, got {device}")
        device = device.index
    if device is None or device < 0:
        return current_device()
    if device >= device_count():
        raise RuntimeError(
            f"device: expected an index below {device_count()}, the number of virtual cards, got "
            f"npu:{device}; ask for more with `run --devices N` or `install(devices=N)`"
        )
    return device


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def init() -> None:
    """The device is ready as soon as it exists."""


def device_count() -> int:
    return native.device_count


def current_device() -> int:
    return _current_index()


def set_device(device: Device) -> None:
    _set_index(index_of(device))


def synchronize(device: Device = None) -> None:
    _synchronize(index_of(device))


class device:
    """A context manager that makes a card current."""

    def __init__(self, device: Device) -> None:
        self.idx = index_of(device)

    def __enter__(self) -> None:
        self.prev_idx = current_device()
        set_device(self.idx)

    def __exit__(self, *exception: object) -> None:
        set_device(self.prev_idx)


class device_of(device):
    def __init__(self, obj: Any) -> None:
        super().__init__(obj.device if obj.device.type == "npu" else None)


@dataclass(frozen=True)
class _DeviceProperties:
    name: str
    total_memory: int
    cube_core_num: int
    vector_core_num: int
    multi_processor_count: int
    L2_cache_size: int


def get_device_properties(device_name: Device = None) -> _DeviceProperties:
    index_of(device_name)
    chip = native.chip()
    cubes, cache = _HARDWARE[chip.name]
    return _DeviceProperties(
        chip.device_name, chip.memory, cubes, 2 * cubes, 2 * cubes, cache << 20
    )


def get_device_name(device_name: Device = None) -> str:
    return get_device_properties(device_name).name


def get_device_capability(device: Device = None) -> None:
    """An NPU has none."""


def can_device_access_peer(device_id: Device, peer_device_id: Device) -> bool:
    return index_of(device_id) != index_of(peer_device_id)


def is_bf16_supported(including_emulation: bool = False) -> bool:
    return True


def is_support_inf_nan() -> bool:
    return True


__getattr__ = missing.attribute_finder(__name__)
