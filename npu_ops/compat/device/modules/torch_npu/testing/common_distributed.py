"""The decorator of the vendor's tests on several cards."""

import unittest
from collections.abc import Callable
from typing import Any

from npu_ops.compat.device.modules import missing
from npu_ops.compat.device.modules.torch_npu import npu


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[[Any], Any]:
    reason = f"needs {npu_number_needed} cards; ask for them with `run --devices`"
    return unittest.skipIf(npu.device_count() < npu_number_needed, reason)


__getattr__ = missing.attribute_finder(__name__)
