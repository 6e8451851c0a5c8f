"""The installed torch_npu: whether it works, its chip, and which operators its CANN has."""

import functools
import importlib
import re
import sys
from typing import Any

from npu_ops.backends.ascend.chips import CHIPS, Chip
from npu_ops.backends.interface import KernelMissing

# torch_npu can be asked for neither; it says so when the operator is called.
_CANN_LACKS_IT = re.compile(r"aclnn\w+GetWorkspaceSize not (in|found)|check CANN version")
_lacking: dict[tuple[str, str], str] = {}


@functools.cache
def _import_failure() -> str | None:
    try:
        importlib.import_module("torch_npu")
    except Exception as error:  # without CANN, its import fails in several ways
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            return "torch_npu is not installed; the extra `npu` brings it"
        return f"torch_npu does not import: {' '.join(str(error).split())}"
    return None


def unusable() -> str | None:
    if sys.modules.get("torch_npu") is None and (reason := _import_failure()):
        return reason
    npu = sys.modules["torch_npu"].npu
    if not (stand_in() or npu.is_available()):
        return "torch_npu finds no device"
    try:
        version = npu.get_soc_version()
    except RuntimeError as error:
        return str(error)
    return None if _chip_of(version) else f"it knows A2, A3 and A5, not {npu.get_device_name()}"


def stand_in() -> str | None:
    return "stand-in" if getattr(sys.modules.get("torch_npu"), "IS_STAND_IN", False) else None


def chip() -> Chip:
    found = _chip_of(sys.modules["torch_npu"].npu.get_soc_version())
    assert found is not None
    return found


def _chip_of(soc_version: int) -> Chip | None:
    return next((chip for chip in CHIPS.values() if soc_version in chip.soc_versions), None)


def missing_reason(operator: str, variant: str = "") -> str | None:
    if not hasattr(sys.modules["torch_npu"], operator):
        return f"this torch_npu has no {operator}"
    return _lacking.get((operator, variant))


def call(operator: str, *arguments: Any, variant: str = "", **options: Any) -> Any:
    """`variant` names options that CANN serves with a newer kernel, which it may lack."""
    try:
        return getattr(sys.modules["torch_npu"], operator)(*arguments, **options)
    except RuntimeError as error:
        if not _CANN_LACKS_IT.search(str(error)):
            raise
        cause = str(error).splitlines()[0]
        _lacking[operator, variant] = f"this CANN cannot run {operator}: {cause}"
        raise KernelMissing from error
