"""torch_npu.npu, which is also torch.npu, on a machine with no device."""

from types import SimpleNamespace
from typing import NoReturn

from npu_ops.backends.ascend.chips import Chip
from npu_ops.compat.torch_npu import _chip, _utils

utils = _utils
config = SimpleNamespace(allow_internal_format=False)


def is_available() -> bool:
    return False


def device_count() -> int:
    return 0


def synchronize(device: object = None) -> None:
    """The stand-in's operators have finished when they return."""


def empty_cache() -> None:
    """There is no device memory."""


def get_soc_version() -> int:
    return _named_chip().soc_versions[0]


def get_device_name(device_name: object = None) -> str:
    return _named_chip().device_name


def _named_chip() -> Chip:
    if _chip.current is None:
        raise RuntimeError("the stand-in is no particular chip; name one with install(chip=...)")
    return _chip.current


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"npu_ops' stand-in has no torch_npu.npu.{name}")
