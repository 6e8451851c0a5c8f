"""The helpers and decorators of the vendor's tests."""

import functools
import re
import unittest
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor

from npu_ops.compat.device.modules import missing
from npu_ops.compat.device.modules.torch_npu import npu

Test = Callable[..., Any]


def get_npu_device() -> str:
    return "npu:0"


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: str | None = None
) -> tuple[Tensor, Tensor]:
    """The same random tensor on the CPU and on the card. `item` is (dtype, format, shape)."""
    dtype, npu_format, shape = item[:3]
    host = torch.from_numpy(numpy.random.uniform(minValue, maxValue, shape).astype(dtype))
    card = host.to(device or get_npu_device())
    return host, card if npu_format == -1 else torch.ops.npu.npu_format_cast(card, npu_format)


def _skipping(reason: Callable[[], str | None]) -> Callable[[Test], Test]:
    def decorate(test: Test) -> Test:
        @functools.wraps(test)
        def run(*arguments: Any, **options: Any) -> Any:
            if (found := reason()) is not None:
                raise unittest.SkipTest(found)
            return test(*arguments, **options)

        return run

    return decorate


def SupportedDevices(supported_devices: Sequence[str]) -> Callable[[Test], Test]:
    """Skip the test unless the card's name starts with one of these families."""

    def reason() -> str | None:
        family = re.match(r"Ascend(910_\d\d|950|910B)", npu.get_device_name())
        is_listed = family is not None and family[0] in supported_devices
        return None if is_listed else f"needs {supported_devices}, not {npu.get_device_name()}"

    return _skipping(reason)


def SkipIfNotGteCANNVersion(base_version: str, module: str = "CANN") -> Callable[[Test], Test]:
    def reason() -> str | None:
        versions = npu.utils.get_cann_version(module), base_version
        have, need = ([int(part) for part in re.findall(r"\d+", each)[:2]] for each in versions)
        return None if have >= need else f"needs {module} {base_version}"

    return _skipping(reason)


__getattr__ = missing.attribute_finder(__name__)
